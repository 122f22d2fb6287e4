"""What users of Ollama and OpenAI bring: arguments, model names and model strings."""

import pytest
from langchain.chat_models import base as chat_models
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError
from langchain_openai import ChatOpenAI

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp, ChatVLLM, register
from langchain_localllm._hub.sources import HubId, locate
from tests.support.processes import assert_runs
from tests.support.scripted import scripted_chat

# The fields of ChatOllama in langchain-ollama 1.2.0.
OLLAMA = """model reasoning validate_model_on_init mirostat mirostat_eta mirostat_tau num_ctx
num_gpu num_thread num_predict repeat_last_n repeat_penalty temperature seed logprobs top_logprobs
stop tfs_z top_k top_p format keep_alive base_url client_kwargs async_client_kwargs
sync_client_kwargs"""


@pytest.mark.parametrize("cls", [ChatLlamaCpp, ChatHuggingFace, ChatVLLM])
def test_every_argument_is_an_option_or_has_a_rule(cls):
    openai = {n for name, f in ChatOpenAI.model_fields.items() for n in (name, f.alias or name)}
    assert {*OLLAMA.split(), *openai} - cls.model_fields.keys() - cls._aliases.rules.keys() == set()


@pytest.mark.parametrize("name", ["num_predict", "max_completion_tokens"])
def test_length_of_a_reply(name):
    assert scripted_chat("chatml", "Hello", max_tokens=None, **{name: 2}).invoke("Hi").text == "He"
    assert scripted_chat("chatml", "Hello").invoke("Hi", **{name: 3}).text == "Hel"


@pytest.mark.parametrize(
    ("given", "option", "value"),
    [
        ({"num_predict": -1}, "max_tokens", None),
        ({"num_ctx": 300}, "n_ctx", 300),
        ({"repeat_penalty": 1.2}, "repetition_penalty", 1.2),
        ({"repeat_last_n": -1}, "last_n_tokens", None),
        ({"reasoning": "low"}, "reasoning_effort", "low"),
        ({"reasoning": {"effort": "high"}}, "reasoning_effort", "high"),
        ({"reasoning": False}, "reasoning", False),
        ({"stop_sequences": ["a"]}, "stop", ["a"]),
        ({"keep_alive": "1h30m"}, "keep_alive", 5400),
        ({"keep_alive": "-1m"}, "keep_alive", None),
        ({"keep_alive": -1}, "keep_alive", None),
    ],
)
def test_argument_has_its_effect(given, option, value):
    assert getattr(scripted_chat("chatml", "Hello", max_tokens=None, **given), option) == value


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ({"format": "json"}, "response_format"),
        ({"base_url": "http://localhost:11434"}, "in this process"),
        ({"api_key": "sesame"}, "token="),
        ({"max_retries": 2}, "with_retry"),
        ({"num_gpu": 9}, "device_map"),
    ],
)
def test_argument_is_refused_with_what_to_write(given, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        ChatHuggingFace(model="a/b", **given)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("hf.co/a/b:Q4_K_M", "Q4_K_M"),
        ("hf.co/a/b:latest", None),
        ("https://huggingface.co/a/b", None),
        ("https://huggingface.co/a/b/tree/main", None),
        ("https://huggingface.co/a/b/resolve/main/q8/c%2B.gguf?download=true", "q8/c+.gguf"),
    ],
)
def test_hub_urls(name, variant):
    assert locate(name) == HubId("a/b", variant)


def test_names_that_need_rewriting():
    with pytest.raises(ModelInvalidRequestError, match="revision='v2'"):
        locate("https://huggingface.co/a/b/tree/v2")
    with pytest.raises(ModelNotFoundError, match=r"Ollama.*qwen3 8b GGUF"):
        ChatLlamaCpp(model="qwen3:8b")


def test_importing_registers_nothing():
    assert_runs(
        "from langchain_localllm import *; from langchain.chat_models import base; "
        "assert 'localllm' not in base._BUILTIN_PROVIDERS"
    )


def test_register_says_when_langchains_table_has_changed(monkeypatch):
    monkeypatch.setattr(chat_models, "_BUILTIN_PROVIDERS", {"openai": "langchain_openai"})
    with pytest.raises(RuntimeError, match="load_chat_model"):
        register()
