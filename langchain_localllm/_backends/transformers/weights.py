"""Loads a checkpoint onto the best device, and runs its forward pass."""

from __future__ import annotations

import inspect
import json
import threading
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from langchain_localllm._backends import hardware
from langchain_localllm._backends.sources import require_engine
from langchain_localllm._backends.transformers import caches
from langchain_localllm._backends.transformers.placement import choose_device_map, choose_dtype
from langchain_localllm._backends.transformers.vocabulary import TokenizerVocabulary

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Checkpoint:
    """Everything that decides which weights are loaded, and where."""

    name: str
    dtype: Any
    device_map: Any
    hub_kwargs: Mapping[str, Any]
    model_kwargs: Mapping[str, Any]


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        name, hub_kwargs = checkpoint.name, checkpoint.hub_kwargs
        base = _base_of_adapter(name, hub_kwargs)
        # An adapter's revision says nothing about its base.
        base_kwargs = {**hub_kwargs, "revision": None} if base else hub_kwargs
        config = _load_config(base or name, base_kwargs)
        self.model = _load_model(checkpoint, config)
        if base and not isinstance(_find_file(name, "tokenizer_config.json", hub_kwargs), Path):
            name, hub_kwargs = base, base_kwargs
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_kwargs)
        self.text_config = self.model.config.get_text_config(decoder=True)
        ends = self.model.generation_config.eos_token_id
        self.vocabulary = TokenizerVocabulary(
            self.tokenizer, self.text_config.vocab_size, ends if isinstance(ends, list) else [ends]
        )
        # With disk offload the first weights are on "meta", and hooks move the inputs.
        self.device = self.model.device if self.model.device.type != "meta" else torch.device("cpu")
        self._accepted = set(inspect.signature(self.model.forward).parameters)
        self._cache_keyword = next((k for k in _CACHE_KEYWORDS if k in self._accepted), "")
        if not self._cache_keyword:
            raise ModelInvalidRequestError(
                f"{type(self.model).__name__} does not use transformers' cache, so it cannot be "
                "run step by step. Try a GGUF build of it with ChatLlamaCpp."
            )
        # Offload hooks and dynamic RoPE change the model as it runs, and workers may share it.
        self._running = threading.Lock()
        self.resumes_in_chunks = self._resumes_in_chunks()

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self.model.config)

    def forward(
        self, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, cache: Any
    ) -> torch.Tensor:
        """The float32 logits after each row's last token."""
        optional = {"position_ids": positions, "attention_mask": mask, "logits_to_keep": 1}
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        with self._running, torch.no_grad():
            output = self.model(ids, use_cache=True, **{self._cache_keyword: cache}, **inputs)
        return output.logits[:, -1].float()

    def _resumes_in_chunks(self) -> bool:
        """Mamba's code forgets its recurrent state when it is given several tokens at once."""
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


def _find_file(name: str, file: str, hub_kwargs: Mapping[str, Any]) -> Path | Exception:
    """The file, or the reason why it is not there."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).exists() else FileNotFoundError(path)
    try:
        revision, token = hub_kwargs["revision"], hub_kwargs["token"]
        return Path(hf_hub_download(name, file, revision=revision, token=token))
    except EntryNotFoundError as error:
        return error


def _base_of_adapter(name: str, hub_kwargs: Mapping[str, Any]) -> str | None:
    if isinstance(_find_file(name, "config.json", hub_kwargs), Path):
        return None
    adapter = _find_file(name, "adapter_config.json", hub_kwargs)
    if isinstance(adapter, LocalEntryNotFoundError):
        raise adapter
    if isinstance(adapter, Exception):
        raise ModelNotFoundError(
            f"{name} has no config.json, so it is not a transformers model. Give the folder or "
            "id of one; for GGUF files, use ChatLlamaCpp or LlamaCpp."
        )
    require_engine("transformers", "peft")
    return str(json.loads(adapter.read_bytes())["base_model_name_or_path"])


def _load_config(name: str, hub_kwargs: Mapping[str, Any]) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, **hub_kwargs)
    except ValueError as error:
        raise ModelInvalidRequestError(
            f"transformers {transformers.__version__} does not know the architecture of {name}. "
            "Upgrade transformers, or pass trust_remote_code=True if the model brings its own "
            f"code and you trust it. ({str(error).splitlines()[0]})"
        ) from error


def _model_class(name: str, config: Any) -> Any:
    saved_as = (config.architectures or [""])[0]
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    decoder = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not config.is_encoder_decoder and not saved_as.endswith("ForMaskedLM"):
        if decoder or is_remote:
            return transformers.AutoModelForCausalLM
        if wrapper:
            return transformers.AutoModelForImageTextToText
    raise ModelInvalidRequestError(
        f"{name} is a {saved_as or config.model_type} model. "
        "Choose a decoder-only model that generates text."
    )


def _load_model(checkpoint: Checkpoint, config: Any) -> Any:
    model_class = _model_class(checkpoint.name, config)
    device_map = choose_device_map() if checkpoint.device_map is None else checkpoint.device_map
    dtype = checkpoint.dtype or choose_dtype(
        device_map,
        saved=config.dtype or config.get_text_config().dtype,
        quantised="quantization_config" in {*vars(config), *checkpoint.model_kwargs},
        fits_in_float32=lambda: _float32_bytes(model_class, config) < hardware.free_memory() * 0.7,
    )
    model, report = model_class.from_pretrained(
        checkpoint.name,
        dtype=dtype,
        device_map=device_map,
        output_loading_info=True,
        **checkpoint.hub_kwargs,
        **checkpoint.model_kwargs,
    )
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(report["missing_keys"]):
        raise ModelInvalidRequestError(
            f"{checkpoint.name} lacks {len(missing)} of the weights of {type(model).__name__}, "
            f"such as {missing[0]}. Choose a checkpoint that was saved for text generation."
        )
    return model.eval()


def _float32_bytes(model_class: Any, config: Any) -> int:
    with torch.device("meta"):
        return 4 * int(model_class.from_config(deepcopy(config)).num_parameters())
