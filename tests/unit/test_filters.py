"""The shortcut to the likeliest tokens gives what a full sort does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from langchain_localllm._runtime.sampling.filters import likeliest


@given(
    st.integers(1, 9000), st.integers(0, 600), st.sampled_from([0, 0.5, 0.999]), st.integers(0, 99)
)
def test_likeliest_tokens(size, count, masked, seed):
    random = np.random.default_rng(seed)
    logits = random.standard_normal(size, np.float32).round(2)
    logits[random.random(size) < masked] = -np.inf
    best = np.argsort(-logits, kind="stable")[:count]
    assert likeliest(logits, count).tolist() == [t for t in best if logits[t] > -np.inf]
