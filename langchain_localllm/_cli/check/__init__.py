"""`localllm check`: a self-test of one model on this machine."""
