"""Translates the arguments of langchain-community's `MLXPipeline` and `ChatMLX`."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from langchain_localllm._common.checks import set_once

from .community import EVERY_MODEL
from .rules import Aliases, Refused, Renamed, Rule

_RULES: dict[str, Rule] = {
    **EVERY_MODEL,
    "model_id": Renamed("model"),
    "adapter_file": Renamed("lora"),
    "lazy": Refused("The constructor always loads the model.", allowed=(True, False)),
    "temp": Renamed("temperature"),
    "max_tokens": Renamed("max_tokens", unset_at=-1),
    "repetition_context_size": Renamed("last_n_tokens", unset_at=0),
    "min_tokens_to_keep": Refused("`min_p` always keeps one token. Lower it.", allowed=(1,)),
    "formatter": Refused("Use `stream`, or a callback."),
}
# In `pipeline_kwargs`, `verbose` is mlx-lm's and not LangChain's.
_PIPELINE_KWARGS = Aliases(
    {**_RULES, "verbose": Refused("To print a reply as it comes, use `stream`.", allowed=(False,))}
)


def _from_model(model: Any, named: dict[str, Any]) -> dict[str, Any]:
    """Unpack `model`. If it is a loaded model, a `model_id` beside it is only its name."""
    if not hasattr(model, "parameters"):
        set_once(named, "model", model)
        return {}
    name = getattr(model, "model_type", type(model).__name__)
    return {"model": name, "pipeline": SimpleNamespace(model=model, tokenizer=None)}


def _from_kwargs(kwargs: Mapping[str, Any], _named: dict[str, Any]) -> dict[str, Any]:
    return _PIPELINE_KWARGS.translate(kwargs, ())


def _from_llm(llm: Any, _named: dict[str, Any]) -> dict[str, Any]:
    if getattr(llm, "provider", None) != "mlx":
        raise ValueError(
            f"llm={type(llm).__name__} cannot be used here. Import MLXPipeline from "
            "langchain_localllm too."
        )
    inherited = llm.model_fields_set - {"echo", "suffix", "callbacks", "metadata", "name", "cache"}
    return {name: getattr(llm, name) for name in inherited}


_BUNDLES = {"model": _from_model, "pipeline_kwargs": _from_kwargs}
MLX_PIPELINE = Aliases(_RULES, _BUNDLES, lifts_model_kwargs=True)
CHAT_MLX = Aliases(
    {**_RULES, "system_message": Refused("It had no effect. Put it first among the messages.")},
    {"llm": _from_llm, **_BUNDLES},
    lifts_model_kwargs=True,
)
