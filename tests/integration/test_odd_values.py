"""Options and files with values that are odd, but have one meaning."""

import json
import pickle
import shutil

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ValidationError

import langchain_localllm as local
from langchain_localllm._session.options import GenerationOptions
from tests.support.scripted import scripted_llm
from tests.support.tiny import tiny_checkpoint, tiny_gguf


def with_generation_config(folder, **fields):
    shutil.copytree(tiny_checkpoint("llama"), folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return local.HuggingFacePipeline(model=folder, max_tokens=3, temperature=0)


def test_quoted_numbers_in_a_generation_config_are_numbers(tmp_path):
    quoted = {"pad_token_id": "2", "eos_token_id": ["2", 7], "min_length": "1", "top_k": "5"}
    with with_generation_config(tmp_path, **quoted, suppress_tokens=["9"]) as llm:
        assert llm.invoke("Hi") and llm._session.lease().info.vocabulary.end_ids == {2, 7}


@pytest.mark.parametrize("fields", [{"pad_token_id": "<pad>"}, {"bad_words_ids": 3}])
def test_wrong_value_in_a_generation_config_is_named(tmp_path, fields):
    with pytest.raises(ValueError, match=rf"json has {next(iter(fields))}="):
        with_generation_config(tmp_path, **fields)


@pytest.mark.parametrize("cls", [local.LlamaCpp, local.HuggingFacePipeline])
def test_huge_whole_number_works_or_is_refused_by_name(cls):
    model = tiny_gguf("llama") if cls is local.LlamaCpp else tiny_checkpoint("llama")
    fields = GenerationOptions.model_fields
    names = [name for name, f in fields.items() if f.annotation in (int | None, float | None)]
    tuned = {"repetition_penalty": 1.1, "dry_multiplier": 1, "max_tokens": 2}
    refusals = {}
    with cls(model=model, n_ctx=16, **tuned) as llm:
        for name in names:
            try:
                llm.invoke("a a a", **{name: 2**70})
            except ModelInvalidRequestError as error:
                refusals[name] = str(error)
    assert {"last_n_tokens", "top_k", "seed", "timeout"} <= set(names) - refusals.keys()
    assert [name for name, message in refusals.items() if name not in message] == []


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [
        (local.ChatHuggingFace, "n_threads", "of llama.cpp, .* on transformers.*OMP_NUM_THREADS"),
        (local.LlamaCpp, "tensor_parallel_size", "of Aphrodite and vLLM, .* Leave it out"),
        (local.HuggingFaceEmbeddings, "pooling", "of llama.cpp, .* on transformers"),
        (local.CTransformers, "n_threads", "of llama.cpp, .* Did you mean 'threads'"),
    ],
)
def test_option_of_another_engine_is_named_as_such(cls, name, message):
    with pytest.raises(ValidationError, match=f"'{name}' is an option {message}"):
        cls(model="m", **{name: 2})


def test_option_of_another_engine_in_a_call():
    with pytest.raises(ModelInvalidRequestError, match=r"'n_threads' is an option of llama\.cpp"):
        scripted_llm("ok").invoke("Hi", n_threads=2)


def test_pickle_holds_only_a_token_that_was_passed(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_machine")
    with local.LlamaCpp(model=tiny_gguf("llama"), n_ctx=16) as llm:
        with llm.model_copy(update={"seed": 1}) as copy:
            stored = pickle.dumps([llm, copy, llm.bind(stop=["a"])])
        with llm.model_copy(update={"token": "hf_passed"}) as copy:
            passed = pickle.dumps(copy)
        assert b"hf_of_the_machine" not in stored and llm.token
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_reader")
    assert pickle.loads(stored)[0].token.get_secret_value() == "hf_of_the_reader"
    assert pickle.loads(passed).token.get_secret_value() == "hf_passed"
