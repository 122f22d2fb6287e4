"""Resolves a model's name to its files: paths, Hugging Face ids and downloads."""
