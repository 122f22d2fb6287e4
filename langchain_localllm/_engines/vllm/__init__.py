"""vLLM and its fork Aphrodite, which bring their own scheduler."""
