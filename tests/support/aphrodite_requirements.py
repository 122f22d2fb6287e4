"""Prints what Aphrodite needs on a CPU. What it lists from torch on is for CUDA."""

from importlib.metadata import requires
from itertools import takewhile

print(
    *takewhile(lambda line: not line.startswith("torch=="), requires("aphrodite-engine")), sep="\n"
)
