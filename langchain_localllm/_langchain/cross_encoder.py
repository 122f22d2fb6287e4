"""Cross-encoders on any engine."""

from pkgutil import resolve_name
from typing import ClassVar

from langchain_core.cross_encoders import BaseCrossEncoder
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._session.sharing import SharedEmbedder, share_embedder

from .encoder import LocalEncoder, checked_text


class LocalCrossEncoder(LocalEncoder, BaseCrossEncoder):
    _activity: ClassVar[str] = "Scoring"

    def _acquire(self) -> SharedEmbedder:
        return share_embedder(resolve_name(self._engine.cross_encoder_loader)(self))

    def score(self, text_pairs: list[tuple[str, str]]) -> list[float]:
        """How well each (query, document) fits. Higher is better, on the model's own scale."""
        rows, _ = self._encode([_checked_pair(pair) for pair in text_pairs], {})
        return [float(row[0]) for row in rows]


def _checked_pair(pair: object) -> tuple[str, str]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ModelInvalidRequestError(f"Give a list of (query, document), not of {pair!r:.100}.")
    return checked_text(pair[0]), checked_text(pair[1])
