"""Checking options, and what tracers and LangChain's cache see of them."""

import math

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.load import dumps
from langchain_core.runnables import ConfigurableField
from pydantic import ValidationError

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp, HuggingFacePipeline, LlamaCpp
from langchain_localllm._engines import spec
from tests.support.calls import WEATHER
from tests.support.scripted import scripted_chat, scripted_llm

CLASSES = [LlamaCpp, ChatLlamaCpp, HuggingFacePipeline, ChatHuggingFace]
BAD = [
    {"temperature": -1},
    {"temperature": math.nan},
    {"top_p": 0},
    {"max_tokens": 0},
    {"stop": [""]},
    {"logit_bias": {-1: 1}},
    {"logit_bias": {1: math.inf}},
    {"choices": []},
    {"min_tokens": 5, "max_tokens": 4},
]


@pytest.fixture(params=["llm", "chat"])
def make(request):
    if request.param == "llm":
        return lambda **options: scripted_llm("one two", **options)
    return lambda **options: scripted_chat("chatml", "one two", **options)


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("options", BAD)
def test_options_are_checked_before_the_model_is_looked_for(cls, options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        cls(model="/no/such/model", **options)


@pytest.mark.parametrize("options", [*BAD, {"stop_token_ids": [10**6]}, {"logit_bias": {"999": 1}}])
def test_bad_option_in_a_call(make, options):
    with pytest.raises(ModelInvalidRequestError, match=next(iter(options))):
        make().invoke("Hi", **options)


@pytest.mark.parametrize("cls", CLASSES)
def test_misspelt_option_gets_the_nearest_name(cls):
    with pytest.raises(ValidationError, match="Did you mean 'temperature'"):
        cls(model="m", temprature=0)


def test_call_refuses_a_misspelt_or_a_load_option(make):
    with pytest.raises(ModelInvalidRequestError, match="Did you mean 'max_tokens'"):
        make().invoke("Hi", max_token=3)
    with pytest.raises(ModelInvalidRequestError, match=r"'n_ctx'.*constructor"):
        make().invoke("Hi", n_ctx=3)


@pytest.mark.parametrize(
    ("cls", "extra"), list(zip(CLASSES, ["llamacpp"] * 2 + ["transformers"] * 2, strict=True))
)
def test_missing_engine_names_its_extra(cls, extra, monkeypatch):
    monkeypatch.setattr(spec, "is_installed", lambda module: False)
    with pytest.raises(ImportError, match=rf"langchain-localllm\[{extra}\]"):
        cls(model="/no/such/model")


def test_copy_is_checked_and_load_options_are_frozen(make):
    model = make()
    with pytest.raises(ValidationError, match="top_p"):
        model.model_copy(update={"top_p": 7})
    with pytest.raises(ValidationError, match="frozen"):
        model.n_ctx = 64


def test_configurable_fields(make):
    model = make()
    model.invoke("Hi")
    configurable = model.configurable_fields(max_tokens=ConfigurableField(id="limit"))
    result = configurable.invoke("Hi", {"configurable": {"limit": 3}})
    assert getattr(result, "text", result) == "one"


def test_cache_hits_only_when_nothing_has_changed(make, tmp_path):
    model = make(cache=InMemoryCache())
    grammar = tmp_path / "g.lark"

    def with_grammar(text):
        grammar.write_text(text)
        return model.invoke("Hi", grammar=grammar)

    calls = [
        lambda: model.invoke("Hi"),
        lambda: model.invoke("Hi", temperature=1),
        lambda: model.bind(regex="o").invoke("Hi"),
        lambda: model.invoke("Hi", stop=["t"]),
        lambda: model.model_copy(update={"stop": ["w"]}).invoke("Hi"),
        lambda: model.model_copy(update={"model": "other"}).invoke("Hi"),
        lambda: model.model_copy(update={"seed": 1}).invoke("Hi"),
    ]
    for count, call in enumerate(calls, 1):
        call(), call()
        assert len(model.script.prompts) == count
    model.top_k = 3
    model.invoke("Hi"), with_grammar('start: "a"'), with_grammar('start: "bb"')
    assert len(model.script.prompts) == len(calls) + 3


def test_template_and_tools_are_in_the_cache_key():
    chat = scripted_chat("chatml", "ok", cache=InMemoryCache())
    for model in (
        chat,
        chat.bind_tools([WEATHER]),
        chat.model_copy(update={"chat_template": "vicuna"}),
    ):
        model.invoke("Hi"), model.invoke("Hi")
    assert len(chat.script.prompts) == 3


def test_tracing_parameters(make):
    model = make(temperature=0.5, max_tokens=9, stop=["x"], token="hf_secret")
    assert model._get_ls_params(max_tokens=3) | {"ls_model_type": ""} == {
        "ls_provider": "scripted",
        "ls_model_name": "scripted",
        "ls_model_type": "",
        "ls_temperature": 0.5,
        "ls_max_tokens": 3,
        "ls_stop": ["x"],
    }
    assert "hf_secret" not in repr(model) + dumps(model) + repr(model._identifying_params)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [("\n", "is empty"), ('// exported\n{"chat_template": "{{ messages }}"}', "damaged")],
)
def test_template_file_that_would_be_misread_is_named(tmp_path, saved, cause):
    (file := tmp_path / "chat_template.json").write_text(saved)
    with pytest.raises((ValueError, ModelInvalidRequestError), match=cause):
        scripted_chat("", "ok", chat_template=file)
