"""Loads an MLX or Hugging Face checkpoint with mlx-lm."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from mlx.utils import tree_map_with_path
from transformers import AutoTokenizer

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._runtime.loaded import NoRoomError

from ..checkpoint_defaults import read_generation_config
from .library import free_memory, mlx_lm, mx, on_gpu
from .spec import MlxOptions
from .weights import Weights, size_of


def load_checkpoint(folder: Path, name: str, options: MlxOptions) -> Weights:
    saved = mlx_lm.utils.load_config(folder)
    try:
        model, config = mlx_lm.utils.load_model(
            folder,
            lazy=True,
            model_config=_with_older_names({**saved, **options.model_kwargs}),
            trust_remote_code=options.trust_remote_code,
        )
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ModelInvalidRequestError(
            f"mlx-lm {mlx_lm.__version__} cannot load {name} ({error!s:.300}). If its files are "
            'damaged, download them again. Otherwise try backend="transformers".'
        ) from error
    known = {*saved, *vars(getattr(model, "args", model))}
    refuse_unknown(options.model_kwargs, known, "MLX's model_kwargs")
    _cast(model, config, options.dtype, free := free_memory())
    if (needed := size_of(model)) > free:  # The system would swap, or kill the process.
        raise NoRoomError(
            f"{name} needs {needed / 1e9:.1f} GB, and MLX can use {free / 1e9:.1f} GB more. "
            "Choose a smaller model, or one in fewer bits: `mlx_lm.convert -q` makes one."
        )
    # mlx-lm silently skips a generation config that it cannot read, such as one with a BOM.
    ends = config.get("eos_token_id")
    config["eos_token_id"] = read_generation_config(folder).get("eos_token_id") or ends
    return Weights(model, _tokenizer(folder, options), _text_config(config))


def adopt(model: Any, tokenizer: Any) -> Weights:
    """Wrap a model and a tokenizer that the user has loaded, as with `mlx_lm.load`."""
    is_wrapped = isinstance(tokenizer, mlx_lm.tokenizer_utils.TokenizerWrapper)
    ends = list(tokenizer.eos_token_ids) if is_wrapped else []
    config = _text_config(vars(getattr(model, "args", model)))
    return Weights(model, tokenizer, {**config, "eos_token_id": ends})


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the language model's settings, which a multimodal checkpoint nests."""
    inner = config.get("text_config") or {}
    inner = inner if isinstance(inner, Mapping) else vars(inner)
    return {**inner, **{key: value for key, value in config.items() if value is not None}}


def _tokenizer(folder: Path, options: MlxOptions) -> Any:
    if options.tokenizer is not None:
        return options.tokenizer
    # With mistral-common installed, a Mistral would get a tokenizer that has no token table.
    defaults = {"trust_remote_code": options.trust_remote_code, "mistral_format": False}
    return AutoTokenizer.from_pretrained(folder, **(defaults | (options.tokenizer_config or {})))


def _with_older_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the names that transformers 4 gave to the settings of a config from transformers 5.

    Most of mlx-lm's models read only those, and without them silently use a default RoPE base.
    """
    rope = config.get("rope_parameters") or {}
    local = rope.get("sliding_attention") or {}
    rope = rope.get("full_attention") or rope
    is_scaled = rope.get("rope_type", "default") != "default"
    layers = config.get("layer_types") or []
    period = layers.index("full_attention") + 1 if {"full_attention"} < set(layers) else None
    older = {
        "rope_theta": rope.get("rope_theta"),
        "rope_scaling": {"type": rope["rope_type"], **rope} if is_scaled else None,
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "rope_local_base_freq": local.get("rope_theta"),
        "sliding_window_pattern": period,
        "full_attention_interval": period,
        "vocab_size": _text_config(config).get("vocab_size"),
    }
    found = {key: value for key, value in older.items() if value and config.get(key) is None}
    if isinstance(inner := config.get("text_config"), Mapping):
        found["text_config"] = _with_older_names(inner)
    return {**config, **found}


def _cast(model: Any, config: Mapping[str, Any], dtype: str | None, free: int) -> None:
    # A CPU only emulates half precision.
    if not (dtype or on_gpu() or config.get("quantization")) and 2 * size_of(model) < 0.7 * free:
        dtype = "float32"
    if dtype and dtype != "auto":
        may_cast = getattr(model, "cast_predicate", lambda _path: True)

        def cast(path: str, array: Any) -> Any:
            is_cast = mx.issubdtype(array.dtype, mx.floating) and may_cast(path)
            return array.astype(getattr(mx, dtype)) if is_cast else array

        model.update(tree_map_with_path(cast, model.parameters()))
