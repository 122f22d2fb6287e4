"""ctransformers, for the GGML files from before GGUF."""
