"""The public classes, one module for each engine."""
