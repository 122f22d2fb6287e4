"""Translates the arguments of langchain-community's classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from langchain_localllm._common.checks import refuse_unknown
from langchain_localllm._engines.ctransformers.spec import SAMPLING_NAMES

from .rules import Aliases, Refused, Renamed, Rule, in_model_kwargs

EVERY_CLASS: dict[str, Rule] = {
    "client": Refused("The class loads its own engine, so give it `model` instead."),
}
EVERY_MODEL: dict[str, Rule] = {**EVERY_CLASS, "callback_manager": Renamed("callbacks")}

_CHAT_FORMATS = {
    **{name: name for name in ("chatml", "alpaca", "vicuna", "baichuan")},
    "llama-2": "llama2",
    "baichuan-2": "baichuan2",
    "chatml-function-calling": "chatml",
}


def _chat_format(name: str | None) -> dict[str, Any]:
    if name is not None and name not in _CHAT_FORMATS:
        raise ValueError("Leave it out for the file's own template, or pass `chat_template`.")
    return {"chat_template": _CHAT_FORMATS[name]} if name else {}


def _penalty_window(size: int | None) -> dict[str, Any]:
    if size == 0:
        raise ValueError("To turn the penalty off, pass repetition_penalty=1.")
    return {"last_n_tokens": None if size == -1 else size}


def _max_tokens(tokens: Any) -> dict[str, Any]:
    return {"max_tokens": None if isinstance(tokens, int) and tokens == -1 else tokens}


_LLAMA_CPP_LOADING: dict[str, Rule] = {
    "model_path": Renamed("model"),
    "n_ctx": Renamed("n_ctx", unset_at=0),
    "n_parts": Refused("The parts of a split GGUF are found by their names.", allowed=(-1,)),
}
_LLAMA_CPP_GENERATION: dict[str, Rule] = {
    **EVERY_MODEL,
    **_LLAMA_CPP_LOADING,
    "seed": Renamed("seed", unset_at=-1),
    "max_tokens": _max_tokens,
    "repeat_penalty": Renamed("repetition_penalty"),
    "last_n_tokens_size": _penalty_window,
    "tfs_z": Renamed("tfs"),
    "f16_kv": lambda is_half: {} if is_half else {"type_k": "f32", "type_v": "f32"},
    "logits_all": lambda _: {},  # It enabled `logprobs`, which are always available here.
    "lora_path": Renamed("lora"),
    "lora_base": Refused("llama.cpp applies a LoRA to any quantisation. Give only `lora`."),
    "grammar": lambda grammar: {"grammar": getattr(grammar, "_grammar", grammar)},
    "grammar_path": lambda path: {"grammar": path and Path(path)},
    **{
        name: in_model_kwargs(name)
        for name in (
            *("rope_freq_base", "rope_freq_scale", "n_ubatch", "n_threads_batch"),
            *("main_gpu", "tensor_split", "split_mode", "offload_kqv"),
        )
    },
}
LLAMA_CPP = Aliases(_LLAMA_CPP_GENERATION, lifts_model_kwargs=True)
CHAT_LLAMA_CPP = Aliases(
    {
        **_LLAMA_CPP_GENERATION,
        "chat_format": _chat_format,
        "echo": Refused("A reply never repeats the messages. LlamaCpp has it.", allowed=(False,)),
        "suffix": Refused("A chat has no gap to fill. LlamaCpp has it."),
    },
    lifts_model_kwargs=True,
)
LLAMA_CPP_EMBEDDINGS = Aliases(
    {
        **EVERY_CLASS,
        **_LLAMA_CPP_LOADING,
        "f16_kv": lambda is_half: {"cache_type": "f16" if is_half else "f32"},
        "device": lambda device: {"n_gpu_layers": device and (0 if device == "cpu" else -1)},
        "seed": lambda _: {},  # Embeddings are deterministic.
        "logits_all": Refused("Embeddings have no logits. Leave it out.", allowed=(False,)),
        "vocab_only": Refused("To tokenize, use LlamaCpp(vocab_only=True).", allowed=(False,)),
    }
)

VLLM = Aliases(
    {
        **EVERY_MODEL,
        "max_new_tokens": Renamed("max_tokens"),
        "lora_request": lambda request: {"lora": request and request.lora_path},
    }
)

_CONFIG_KEYS = {
    **{key: Renamed(key) for key in (*SAMPLING_NAMES, "stop", "reset", "batch_size")},
    **{key: Renamed(key) for key in ("gpu_layers", "mmap", "mlock")},
    **{key: Renamed(key, unset_at=-1) for key in ("seed", "threads", "last_n_tokens")},
    "max_new_tokens": Renamed("max_tokens"),
    "context_length": Renamed("n_ctx", unset_at=-1),
    "stream": Renamed("streaming"),
}


def _config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    refuse_unknown(config or (), _CONFIG_KEYS, "It")
    options = Aliases(_CONFIG_KEYS).translate(config or {}, ())
    return {name: value for name, value in options.items() if value is not None}


def _chat_config(config: Mapping[str, Any] | None) -> dict[str, Any]:
    options = _config(config)
    if not options.pop("reset", True):
        raise ValueError("A chat goes on from its messages, so `reset` stays True.")
    return options


_CTRANSFORMERS_RULES: dict[str, Rule] = {
    **EVERY_MODEL,
    **{key: _CONFIG_KEYS[key] for key in ("max_new_tokens", "context_length")},
}
CTRANSFORMERS = Aliases({**_CTRANSFORMERS_RULES, "config": _config, "model_kwargs": _config})
CHAT_CTRANSFORMERS = Aliases(
    {**_CTRANSFORMERS_RULES, "config": _chat_config, "model_kwargs": _chat_config}
)
CTRANSFORMERS_EMBEDDINGS = Aliases({**EVERY_CLASS, "config": _config})
