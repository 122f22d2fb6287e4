"""Continuous batching, the prefix cache, preemption and speculative decoding."""
