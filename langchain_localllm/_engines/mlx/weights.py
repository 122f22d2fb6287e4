"""A loaded MLX model and its LoRAs, which runners on several threads can share."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from langchain_core.exceptions import ModelInvalidRequestError
from mlx.utils import tree_flatten

from langchain_localllm._runtime.request import Lora

from ..transformers.vocabulary import TokenizerVocabulary
from . import caches
from .caches import Cache, Layout, Stack
from .library import WiredMemory, cache, mlx_lm, mx


def size_of(model: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


class Weights:
    def __init__(self, model: Any, tokenizer: Any, config: Mapping[str, Any]) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self._adapted: dict[Lora | None, Any] = {None: model}
        self._running = threading.Lock()  # Some layers keep state as they run.
        self._wired = WiredMemory.shared()
        # The trial passes are never evaluated. Their shapes and their errors are all that is read.
        used = self.new_cache()
        self.vocabulary_size: int = model(mx.array([[0]]), cache=used).shape[-1]
        self.layout = Layout.of(used)
        self.can_stack = self._can_stack(used)
        # Unlike `parameters`, `state` has private arrays too. No other thread could evaluate them.
        mx.eval(model.state)
        ends: Any = config.get("eos_token_id")
        self.vocabulary = TokenizerVocabulary(
            tokenizer, self.vocabulary_size, ends if isinstance(ends, list) else [ends]
        )

    @property
    def ignored_window(self) -> int | None:
        """The model's sliding window, if mlx-lm attends past it, as it does for Gemma 2."""
        layers = self.config.get("layer_types") or ["sliding_attention"]
        slides = self.config.get("use_sliding_window", True) and "sliding_attention" in layers
        return self.config.get("sliding_window") if slides and self.layout.always_rewinds else None

    def new_cache(self) -> Cache:
        return list(cache.make_prompt_cache(self.model))

    def run(
        self, tokens: Sequence[Sequence[int]], held: Cache, rows: int, lora: Lora | None
    ) -> Any:
        """Add a row of tokens to each row of a cache. Return the last `rows` logits of each."""
        model = self.model_for(lora)
        with self._running:
            output = model(mx.array(tokens), cache=held)
            # Logits that are not evaluated cost nothing.
            logits = output[:, -rows:].astype(mx.float32) if rows else mx.zeros((len(tokens), 0))
            del output
            mx.eval(logits, [layer.state for layer in held])
        return np.array(logits)

    def model_for(self, lora: Lora | None) -> Any:
        """Return the model with a LoRA's layers. It shares the arrays of the plain model."""
        with self._running:
            if lora and lora not in self._adapted:
                try:
                    model = mlx_lm.utils.load_adapters(_copy_modules(self.model, {}), lora.path)
                    mx.eval(model.eval().state)
                except Exception as error:
                    raise ModelInvalidRequestError(
                        f"{lora.path} cannot be used as a LoRA of this model ({error!s:.400}). "
                        "Give an adapter that `mlx_lm.lora` trained on it."
                    ) from error
                self._adapted[lora] = model
            return self._adapted[lora]

    def _can_stack(self, used: Cache) -> bool:
        """Try a batch. Some caches cannot merge, and some layers take one position for all rows."""
        stack = Stack()
        try:
            stack.add({slot: caches.copy(used) for slot in range(2)})
            self.model(mx.array([[0], [0]]), cache=stack.cache)
            stack.copy_of(0)
        except Exception:
            return False
        return True


def _copy_modules(node: Any, copies: dict[int, Any]) -> Any:
    """Copy a tree of modules, but not its arrays or functions. A module is a dict."""
    if type(node) in (list, tuple):
        return type(node)(_copy_modules(child, copies) for child in node)
    if not isinstance(node, dict):
        return node
    if id(node) not in copies:
        copies[id(node)] = own = copy.copy(node)
        for name, child in node.items():
            own[name] = _copy_modules(child, copies)
    return copies[id(node)]
