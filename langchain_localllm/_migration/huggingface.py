"""Translates the arguments of langchain-huggingface's classes."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from .community import EVERY_CLASS, EVERY_MODEL
from .generation import GENERATE, from_generate, settings_of
from .rules import Aliases, Refused, Renamed, Rule

_TASKS = (
    *("text-generation", "text2text-generation", "image-text-to-text"),
    *("summarization", "translation"),
)


LoadedPair = SimpleNamespace
"""Stands in for a pipeline around a loaded model. Pickles of release 0.1.0 use this name."""


def _name_of(model: Any) -> str:
    return str(model.name_or_path or type(model).__name__)


def _model(model: Any) -> dict[str, Any]:
    if not hasattr(model, "generation_config"):
        return {"model": model}
    return {"model": _name_of(model), "pipeline": LoadedPair(model=model, tokenizer=None)}


def _device(device: Any) -> dict[str, Any]:
    place = device if isinstance(device, int | None) else str(device)
    return {"device_map": "cpu" if place == -1 else place}


_SHARED: dict[str, Rule] = {
    **EVERY_MODEL,
    **GENERATE,
    "model": _model,
    "model_id": Renamed("model"),
    "task": Refused(f"It can be one of: {', '.join(_TASKS)}.", allowed=_TASKS),
    "backend": Refused("Only transformers' own runs here.", allowed=("default", "pipeline")),
    "device": _device,
    "torch_dtype": Renamed("dtype"),
    "use_auth_token": Renamed("token"),
    "batch_size": Renamed("max_batch_size"),
    "max_length": Renamed("n_ctx"),
    "do_sample": lambda samples: {} if samples else {"temperature": 0},
}
_LLM_RULES: dict[str, Rule] = {
    **_SHARED,
    "return_full_text": Renamed("echo"),
    "skip_prompt": lambda skips: {"echo": not skips},
}
_NO_ECHO = "A reply never repeats the messages. Leave it out."
_CHAT_RULES: dict[str, Rule] = {
    **_SHARED,
    "stop_sequences": Renamed("stop"),
    "stream_usage": Refused("A stream always reports usage. Leave it out.", allowed=(True,)),
    "return_full_text": Refused(_NO_ECHO, allowed=(False,)),
    "skip_prompt": Refused(_NO_ECHO, allowed=(True,)),
}


def _bundles(rules: Mapping[str, Rule]) -> dict[str, Any]:
    def of_pipeline(pipe: Any, named: Mapping[str, Any]) -> dict[str, Any]:
        found = {} if isinstance(pipe, LoadedPair) else settings_of(pipe)
        return {**of_kwargs(found, named), "pipeline": pipe, "model": _name_of(pipe.model)}

    def of_kwargs(kwargs: Mapping[str, Any], _named: Mapping[str, Any]) -> dict[str, Any]:
        return Aliases(rules).translate(from_generate(kwargs), ())

    def of_config(config: Any, named: Mapping[str, Any]) -> dict[str, Any]:
        return of_kwargs({"generation_config": config}, named)

    return {"pipeline": of_pipeline, "generation_config": of_config, "pipeline_kwargs": of_kwargs}


def _from_llm(llm: Any, named: dict[str, Any]) -> dict[str, Any]:
    """Copy the options of `llm`. A `tokenizer` or `model_id` beside it gives only the template."""
    if getattr(llm, "provider", None) != "transformers":
        raise ValueError(
            f"llm={type(llm).__name__} cannot be used here. Import HuggingFacePipeline from "
            "langchain_localllm too. Hosted endpoints stay with langchain-huggingface."
        )
    tokenizer, name = named.pop("tokenizer", None), named.pop("model", None)
    if tokenizer is None and name not in (None, llm.model):
        from transformers import AutoTokenizer

        token = llm.token and llm.token.get_secret_value()
        tokenizer = AutoTokenizer.from_pretrained(name, token=token)
    inherited = llm.model_fields_set - {"echo", "suffix", "callbacks", "metadata", "name", "cache"}
    template = {} if tokenizer is None else {"chat_template": tokenizer.get_chat_template()}
    return {**{name: getattr(llm, name) for name in inherited}, **template}


HUGGING_FACE_PIPELINE = Aliases(_LLM_RULES, _bundles(_LLM_RULES), lifts_model_kwargs=True)
CHAT_HUGGING_FACE = Aliases(
    _CHAT_RULES, {"llm": _from_llm, **_bundles(_CHAT_RULES)}, lifts_model_kwargs=True
)
HUGGING_FACE_EMBEDDINGS = Aliases(
    {
        **EVERY_CLASS,
        "model_name": Renamed("model"),
        "show_progress": Renamed("progress"),
        "use_auth_token": Renamed("token"),
    },
    lifts_model_kwargs=True,
)
