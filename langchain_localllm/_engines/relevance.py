"""Puts the scores of every engine's cross-encoders on one scale."""

from typing import Any

import numpy as np


def relevance(logits: Any) -> Any:
    """Return a column with the probability of relevance for each row of one or two logits.

    One logit is the log-odds. Of two, the second is for "relevant".
    """
    rows = np.asarray(logits, np.float64)
    odds = rows[:, 1:2] - rows[:, :1] if rows.shape[1] > 1 else rows
    return np.exp(-np.logaddexp(0, -odds))
