"""transformers, through a step loop over its caches."""
