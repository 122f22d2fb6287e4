"""Loads a checkpoint onto the best device."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError
from safetensors import SafetensorError
from transformers.quantizers import AutoHfQuantizer

from langchain_localllm._hub.sources import read_json
from langchain_localllm._runtime.loaded import NoRoomError

from ..spec import require_engine
from . import generation_config, placement
from .attention import use_grouped_attention
from .linear import use_onednn_linear
from .vision import load_processor

GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OVERFLOWS_FLOAT16 = ("gemma2", "gemma3", "glm4", "plamo2")


@dataclass(frozen=True)
class Checkpoint:
    """Everything that decides which weights are loaded, and where."""

    name: str
    dtype: Any
    device_map: Any
    hub_kwargs: Mapping[str, Any]
    model_kwargs: Mapping[str, Any]
    tokenizer: Any = None


def load_checkpoint(
    checkpoint: Checkpoint,
) -> tuple[Any, Any, Callable[[], Any] | None, list[Path]]:
    """Return the model, its tokenizer, a loader of its image processor, and its files' folders."""
    name, hub_kwargs = checkpoint.name, checkpoint.hub_kwargs
    base = _base_of_adapter(name, hub_kwargs)
    # An adapter's revision says nothing about its base.
    base_kwargs = {**hub_kwargs, "revision": None} if base else hub_kwargs
    config = _load_config(base or name, base_kwargs)
    files = [_find_file(base or name, "config.json", base_kwargs)]
    files += [_find_file(name, "adapter_config.json", hub_kwargs)] if base else []
    folders = [file.parent for file in files if isinstance(file, Path)]
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and any(
        isinstance(_find_file(base or name, file, base_kwargs), Path) for file in _PROCESSOR_FILES
    )
    processor = partial(load_processor, base or name, config, base_kwargs) if has_vision else None
    if isinstance(file := _find_file(name, GENERATION_CONFIG, hub_kwargs), Path):
        given = {"generation_config": generation_config.read(file), **checkpoint.model_kwargs}
        checkpoint = replace(checkpoint, model_kwargs=given)
    # An adapter's layer names are those of the text-only class, so load that where there is one.
    model = _load_model(checkpoint, config, has_vision=has_vision and not base)
    if base and not isinstance(_find_file(name, "tokenizer_config.json", hub_kwargs), Path):
        name, hub_kwargs = base, base_kwargs
    if checkpoint.tokenizer is not None:
        return model, checkpoint.tokenizer, processor, folders
    # With mistral-common installed, a Mistral would get a tokenizer that has no token table.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **hub_kwargs)
    return model, tokenizer, processor, folders


def _find_file(name: str, file: str, hub_kwargs: Mapping[str, Any]) -> Path | Exception:
    """Return the path of a checkpoint's file, downloading it if needed, or the lookup's error."""
    if Path(name).is_dir():
        path = Path(name, hub_kwargs.get("subfolder", ""), file)
        return path if path.exists() else FileNotFoundError(path)
    try:
        where = {key: value for key, value in hub_kwargs.items() if key != "trust_remote_code"}
        return Path(hf_hub_download(name, file, **where))
    except EntryNotFoundError as error:
        return error


def _base_of_adapter(name: str, hub_kwargs: Mapping[str, Any]) -> str | None:
    """Return the base model's name if `name` is a PEFT adapter, or None if it is a whole model."""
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
    return str(read_json(adapter)["base_model_name_or_path"])


def _load_config(name: str, hub_kwargs: Mapping[str, Any]) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, **hub_kwargs)
    except ValueError as error:
        raise ModelInvalidRequestError(
            f"transformers {transformers.__version__} does not know the architecture of {name}. "
            "Upgrade transformers, or pass trust_remote_code=True if the model brings its own "
            f"code and you trust it. ({str(error).splitlines()[0]})"
        ) from error


def _model_class(name: str, config: Any, *, has_vision: bool) -> Any:
    saved_as = (config.architectures or [""])[0]
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    decoder = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
    elif not saved_as.endswith("ForMaskedLM"):
        if is_remote or (decoder and not has_vision):
            return transformers.AutoModelForCausalLM
        if wrapper:
            return transformers.AutoModelForImageTextToText
    raise ModelInvalidRequestError(
        f"{name} is a {saved_as or config.model_type} model. Choose one that generates text from "
        "text, or for embeddings use HuggingFaceEmbeddings."
    )


def _load_model(checkpoint: Checkpoint, config: Any, *, has_vision: bool) -> Any:
    model_class = _model_class(checkpoint.name, config, has_vision=has_vision)
    if (device_map := checkpoint.device_map) is None:
        placement.warn_once_of_unused_gpu()
        device_map = placement.choose_device_map()
    is_quantised = "quantization_config" in {*vars(config), *checkpoint.model_kwargs}
    is_full_size = _warn_if_dequantised(checkpoint, config) or not is_quantised
    free = placement.room_on(device_map) if is_full_size else None
    count = 0 if free is None else _parameter_count(model_class, config, checkpoint)
    dtype = checkpoint.dtype or placement.choose_dtype(
        device_map,
        saved=config.dtype or config.get_text_config().dtype,
        quantised=is_quantised,
        overflows_float16=config.get_text_config().model_type.startswith(_OVERFLOWS_FLOAT16),
        parameters=lambda: count or _parameter_count(model_class, config, checkpoint),
    )
    # Checked first, since the system would kill the process without a message.
    needed = count * (4 if str(dtype).endswith("float32") else 2)
    if free is not None and needed > free:
        raise NoRoomError(
            f"{checkpoint.name} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free "
            f"on {device_map}. Run a quantised GGUF build with ChatLlamaCpp, or pass "
            'device_map="auto" and an `offload_folder` in model_kwargs.'
        )
    try:
        model, report = model_class.from_pretrained(
            checkpoint.name,
            dtype=dtype,
            device_map=device_map,
            output_loading_info=True,
            **checkpoint.hub_kwargs,
            **checkpoint.model_kwargs,
        )
    except (SafetensorError, UnpicklingError) as error:
        raise ModelInvalidRequestError(
            f"The weights of {checkpoint.name} are cut short or damaged ({error}). Download them "
            "again; in a Git clone, run `git lfs pull`."
        ) from error
    except RuntimeError as error:
        if not placement.is_out_of_memory(error):
            raise
        raise NoRoomError(
            f"{checkpoint.name} does not fit on the GPU. Choose a quantised checkpoint, or pass "
            'device_map="auto" to put the rest on the CPU.'
        ) from error
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(report["missing_keys"]):
        raise ModelInvalidRequestError(
            f"{checkpoint.name} lacks {len(missing)} of the weights of {type(model).__name__}, "
            f"such as {missing[0]}. Choose a checkpoint that was saved for text generation."
        )
    if checkpoint.device_map is None:
        _warn_if_offloaded(checkpoint.name, placement.devices_of(model))
    if "attn_implementation" not in checkpoint.model_kwargs:
        use_grouped_attention(model)
    use_onednn_linear(model)
    return model.eval()


def _warn_if_offloaded(name: str, devices: Sequence[str]) -> None:
    if len(devices) > 1 and (slow := [place for place in devices if place in ("CPU", "disk")]):
        warnings.warn(
            f"{name} does not fit on the GPU, so each token has to fetch weights from the "
            f"{' and the '.join(slow)}, which is many times slower. Choose a quantised checkpoint, "
            'or a GGUF build with ChatLlamaCpp. To keep it this way, pass device_map="auto".',
            stacklevel=2,
        )


def _warn_if_dequantised(checkpoint: Checkpoint, config: Any) -> bool:
    """Return whether MXFP4 weights get dequantised, and warn, since transformers only logs it."""
    saved = getattr(config, "quantization_config", None)
    if not isinstance(saved, dict) or saved.get("quant_method") != "mxfp4":
        return False
    if getattr(checkpoint.model_kwargs.get("quantization_config"), "dequantize", False):
        return True
    quantiser = AutoHfQuantizer.from_config(dict(saved), pre_quantized=True)
    quantiser.validate_environment()
    if quantiser.quantization_config.dequantize:
        warnings.warn(
            f"The MXFP4 experts of {checkpoint.name} become bfloat16 here, nearly four times their "
            "size. To keep them small, run its GGUF with ChatLlamaCpp, or install `kernels` and "
            "`triton` (an NVIDIA GPU must have compute capability 7.5 or more).",
            stacklevel=2,
        )
    return bool(quantiser.quantization_config.dequantize)


def _parameter_count(model_class: Any, config: Any, checkpoint: Checkpoint) -> int:
    is_trusted = checkpoint.hub_kwargs["trust_remote_code"]
    with torch.device("meta"):
        empty = model_class.from_config(deepcopy(config), trust_remote_code=is_trusted)
    return int(empty.num_parameters())
