"""The transformers engine, which we run one forward pass at a time over its KV caches."""
