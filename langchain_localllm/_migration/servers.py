"""Translates the arguments of `ChatOllama` and `ChatOpenAI`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from .rules import Aliases, Refused, Renamed, Rule

_NO_CONNECTION = Refused(
    "The model runs in this process, without a connection. Leave it out.", ({},)
)
_OPENAI_ONLY = Refused("Only OpenAI's service has it. Leave it out.", (False, [], {}))
# Advice for engines that lack the option.
_ADVICE = {
    "n_gpu_layers": 'Only GGUF and GGML models have it. On transformers, write device_map="auto".',
    "n_threads": "Only GGUF and GGML models have it. Set OMP_NUM_THREADS.",
}


def _num_predict(count: int | None) -> dict[str, Any]:
    """Map `num_predict` to `max_tokens`. Ollama's -1 and -2 both mean as many as fit."""
    return {"max_tokens": None if count in (-1, -2) else count}


def _reasoning(value: Any) -> dict[str, Any]:
    if value in ("low", "medium", "high"):
        return {"reasoning_effort": value}
    if not isinstance(value, Mapping):
        return {"reasoning": value}
    if value.keys() - {"effort"}:
        raise ValueError(
            "Reasoning always comes whole. Write reasoning_effort=... or reasoning=True."
        )
    return {"reasoning_effort": value.get("effort")}


SERVERS: dict[str, Rule] = {
    "num_predict": _num_predict,
    "num_ctx": Renamed("n_ctx"),
    "num_gpu": Renamed("n_gpu_layers"),
    "num_thread": Renamed("n_threads"),
    "mirostat": Renamed("mirostat_mode"),
    "repeat_last_n": Renamed("last_n_tokens", unset_at=-1),
    "repeat_penalty": Renamed("repetition_penalty"),
    "tfs_z": Renamed("tfs"),
    "reasoning": _reasoning,
    "max_completion_tokens": Renamed("max_tokens"),
    "model_name": Renamed("model"),
    "request_timeout": Renamed("timeout"),
    "stop_sequences": Renamed("stop"),
    "format": Refused(
        'Write .bind(response_format={"type": "json_object"}), or .with_structured_output(schema).',
        ("",),
    ),
    "validate_model_on_init": Refused("The constructor always loads the model.", (True, False)),
    "stream_usage": Refused("A stream always ends with its usage. Leave it out.", (True,)),
    "max_retries": Refused("Write .with_retry(stop_after_attempt=3).", (0,)),
    "stream_chunk_timeout": Refused("Write timeout=..., which covers the whole reply."),
    "extra_body": Refused("Give each entry as an option of its own, such as top_k=20.", ({},)),
    "tiktoken_model_name": Refused("Tokens are counted with the model's own. Leave it out."),
    "truncation": Refused("A prompt is never cut. Use `trim_messages`.", ("disabled",)),
    **dict.fromkeys(
        ("api_key", "openai_api_key"),
        Refused("No service is called. Leave it out; for a gated repository, write token=..."),
    ),
    **dict.fromkeys(
        (
            *("base_url", "client_kwargs", "async_client_kwargs", "sync_client_kwargs"),
            *("openai_api_base", "openai_proxy", "default_headers", "default_query"),
            *("async_client", "root_client", "root_async_client"),
            *("http_client", "http_async_client", "http_socket_options"),
        ),
        _NO_CONNECTION,
    ),
    **dict.fromkeys(
        (
            *("organization", "openai_organization", "service_tier", "store", "verbosity"),
            *("include", "include_response_headers", "disabled_params", "context_management"),
            *("prompt_cache_options", "use_previous_response_id", "use_responses_api"),
        ),
        _OPENAI_ONLY,
    ),
}


def with_servers_arguments(aliases: Aliases, fields: Collection[str]) -> Aliases:
    """Add the Ollama and OpenAI rules to `aliases`. The class's own rules and fields win."""
    rules: dict[str, Rule] = {}
    for name, rule in SERVERS.items():
        if isinstance(rule, Renamed) and rule.name not in fields:
            rules[name] = Refused(_ADVICE[rule.name])
        elif (name in fields) == (rule is _reasoning):
            rules[name] = rule
    return replace(aliases, rules={**rules, **aliases.rules})
