"""The vocabulary inside a GGUF file."""

from langchain_localllm._runtime.request import closed_error
from langchain_localllm._runtime.vocabulary import Vocabulary

from .native import Weights


class LlamaVocabulary(Vocabulary):
    def __init__(self, weights: Weights) -> None:
        self._weights: Weights | None = weights
        controls, user_defined, ends = weights.token_kinds()
        self.pieces = weights.pieces()
        self.added = {self.spell(t): t for t in controls | user_defined if self.pieces[t]}
        self.control_ids = frozenset(controls)
        self.end_ids = frozenset(ends)
        self.start_ids = [weights.bos] if weights.adds_bos else []
        self.bos_token = self.spell(weights.bos) if weights.bos >= 0 else ""
        self.eos_token = self.spell(weights.eos) if weights.eos >= 0 else ""

    def _tokenize(self, text: str) -> list[int]:
        # The local reference keeps the weights alive if the model is closed meanwhile.
        weights = self._weights
        if weights is None:
            raise closed_error()
        return weights.tokenize(text.encode())

    def close(self) -> None:
        self._weights = None
