"""The MLX engine, which we run one forward pass at a time over mlx-lm's models and caches."""
