"""A loaded transformers model, which several workers may share, and its forward pass."""

import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._runtime.request import Lora

from . import caches
from .attention import without_cudnn
from .traits import Traits, long_rope
from .vision import ProcessorVision, find_vision
from .vocabulary import TokenizerVocabulary

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class Weights:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        processor: Callable[[], Any] | None = None,
        folders: Sequence[Path] = (),
    ) -> None:
        self.model, self.tokenizer, self.folders = model, tokenizer, folders
        self.text_config = model.config.get_text_config(decoder=True)
        self.has_encoder = bool(model.config.is_encoder_decoder)
        ends = model.generation_config.eos_token_id
        self.vocabulary = TokenizerVocabulary(
            tokenizer,
            self.text_config.vocab_size,
            ends if isinstance(ends, list) else [ends],
            encodes=self.has_encoder,
        )
        # With disk offload the first weights are on "meta", and hooks move the inputs.
        self.device = model.device if model.device.type != "meta" else torch.device("cpu")
        # PEFT's wrapper passes its arguments on.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepted = set(inspect.signature(inner.forward).parameters)
        self._cache_keyword = next((k for k in _CACHE_KEYWORDS if k in self._accepted), "")
        # Offload hooks, dynamic RoPE and LoRAs change the model as it runs.
        self._running = threading.Lock()
        self._own_adapters = list(getattr(model, "peft_config", ()))
        self._adapter_names: dict[Lora, str] = {}
        self._active: list[str] | None = self._own_adapters
        self.traits = Traits.of(self.text_config)
        self.can_step = self.traits.steps and self._can_step()
        self.can_stack = self.can_step and self._can_stack()
        self.resumes_in_chunks = self.can_step and self._resumes_in_chunks()
        self.vision: ProcessorVision | None = None
        self.vision_advice = ""
        if processor and self.can_step and "pixel_values" in self._accepted:
            rope_index = getattr(inner.base_model, "get_rope_index", None)
            self.vision, self.vision_advice = find_vision(
                lambda: ProcessorVision(processor(), model.config, rope_index)
            )

    def new_cache(self) -> Any:
        return caches.new(self.model.config)

    def used_cache(self) -> Any:
        """Return a cache that has held tokens, and so has all of its tensors allocated."""
        return deepcopy(self._used_cache)

    def load_lora(self, lora: Lora) -> None:
        with self._running:
            if lora in self._adapter_names:
                return
            name, self._active = f"lora{len(self._adapter_names)}_{lora.version[-8:]}", None
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Already found a `peft_config`")
                    report = self.model.load_adapter(
                        adapter_name=name, **self._adapter_arguments(lora)
                    )
                if unused := sorted(report.unexpected_keys):
                    raise ValueError(f"the model has no place for {unused[0]}")
            except Exception as error:
                if name in getattr(self.model, "peft_config", ()):
                    self.model.delete_adapter(name)
                raise ModelInvalidRequestError(
                    f"{lora.path} cannot be used as a LoRA of this model ({error}). Give a PEFT "
                    "adapter that was trained on it."
                ) from error
            self._adapter_names[lora] = name

    def _adapter_arguments(self, lora: Lora) -> dict[str, Any]:
        """Return `load_adapter`'s arguments. A text-only LoRA gets the vision wrapper's prefix."""
        import peft

        is_wrapper = hasattr(self.model.base_model, "language_model")
        tensors = peft.load_peft_weights(lora.path, device="cpu") if is_wrapper else {}
        if not any(name.startswith("base_model.model.model.layers.") for name in tensors):
            return {"peft_model_id": lora.path}
        with_prefix = partial(re.sub, r"^base_model\.model\.model\.", "model.language_model.")
        return {
            "peft_config": peft.PeftConfig.from_pretrained(lora.path),
            "adapter_state_dict": {with_prefix(name): tensor for name, tensor in tensors.items()},
        }

    @contextmanager
    def running(self, lora: Lora | None) -> Iterator[None]:
        """Lock the model for one pass, with `lora` and the model's own adapters active."""
        with self._running, without_cudnn:
            wanted = (
                [*self._own_adapters, self._adapter_names[lora]] if lora else self._own_adapters
            )
            if wanted != self._active and getattr(self.model, "peft_config", None):
                if wanted:
                    self.model.enable_adapters()
                    self.model.set_adapter(wanted)
                else:
                    self.model.disable_adapters()
                self.model.eval()
            self._active = wanted
            yield

    def forward(
        self,
        ids: torch.Tensor,
        positions: torch.Tensor,
        mask: torch.Tensor | None,
        cache: Any,
        rows: int = 1,
        lora: Lora | None = None,
        uses_long_rope: bool = False,
        image_inputs: Mapping[str, Any] | None = None,
    ) -> torch.Tensor:
        """Return the float32 logits after the last `rows` tokens of each sequence."""
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": rows}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        for name, value in (image_inputs or {}).items():
            is_float = torch.is_tensor(value) and value.is_floating_point()
            kind = {"dtype": self.model.dtype} if is_float else {}
            inputs[name] = value.to(self.device, **kind) if torch.is_tensor(value) else value
        rope = long_rope(self.model, self.traits.rope_switch) if uses_long_rope else nullcontext()
        with self.running(lora), rope, torch.no_grad():
            output = self.model(ids, use_cache=True, **{self._cache_keyword: cache}, **inputs)
        return output.logits[:, -rows:].float()

    def _can_step(self) -> bool:
        """Whether a forward pass works with our cache. Remote code may need its own, or none."""
        if self.has_encoder or not self._cache_keyword:
            return False
        ids = torch.arange(2, device=self.device)[None]
        try:
            self.forward(ids, ids, None, cache := self.new_cache())
        except (AttributeError, TypeError, LookupError, ValueError):
            return False
        self._used_cache = cache
        return caches.size_of(cache) > 0

    def _can_stack(self) -> bool:
        """Whether sequences can share a left-padded batch."""
        cache = self.new_cache()
        # A model that takes no positions counts them from the length of its cache.
        is_shifted_by_padding = caches.has_attention(cache) and "position_ids" not in self._accepted
        return self.traits.stacks and caches.can_stack(cache) and not is_shifted_by_padding

    def _resumes_in_chunks(self) -> bool:
        """Whether a pass of several tokens reads the recurrent state. Mamba's code ignores it."""
        cache = self.new_cache()
        if not any(cache.is_linear):
            return True
        ids = torch.arange(2, device=self.device)[None]
        self.forward(ids, ids, None, cache)
        altered = deepcopy(cache)
        for state in caches.recurrent_states(altered):
            state += 1
        usual, other = (self.forward(ids, ids + 2, None, each) for each in (cache, altered))
        return not caches.recurrent_states(cache) or not torch.equal(usual, other)
