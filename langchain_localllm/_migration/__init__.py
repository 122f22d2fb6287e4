"""The arguments of langchain-community's and langchain-huggingface's classes, as our options."""
