"""What is particular to ctransformers, on distilgpt2."""

import json
import pickle

import pytest
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError
from pydantic import ValidationError

from langchain_localllm import ChatCTransformers, CTransformers, LlamaCpp
from langchain_localllm._engines.ctransformers import native
from tests.conformance.test_equivalence import PROMPTS
from tests.support.engines import CTRANSFORMERS, LLAMA_CPP, info
from tests.support.ggml import gpt2_ggml
from tests.support.models import SMALL, gguf


@pytest.fixture
def engine():
    return CTRANSFORMERS


@pytest.mark.slow
def test_greedy_text_is_the_engines_own_also_beside_llama_cpp(llm):
    from ctransformers import AutoModelForCausalLM

    with LLAMA_CPP.llm(max_tokens=1) as other:
        assert other.invoke(PROMPTS[0]) == " Paris"
    own = AutoModelForCausalLM.from_pretrained(str(gpt2_ggml()), model_type="gpt2")
    for prompt in PROMPTS[:3]:
        assert llm.invoke(prompt) == own(prompt, top_k=1, repetition_penalty=1, max_new_tokens=12)


def test_config_keys_become_options_and_reach_the_engine(engine, monkeypatch):
    seen, create, evaluate = {}, native.LLM, native.Model.evaluate

    def creating(path, model_type, *, config, lib):
        seen.update(vars(config), lib=lib, batch_size=None, threads=None)
        return create(path, model_type, config=config, lib=lib)

    def evaluating(self, tokens, position):
        run = self._llm.ctransformers_llm_batch_eval

        def recording(*arguments):
            seen["batch_size"], seen["threads"] = arguments[-2:]
            return run(*arguments)

        with monkeypatch.context() as patch:
            patch.setitem(vars(self._llm), "ctransformers_llm_batch_eval", recording)
            return evaluate(self, tokens, position)

    monkeypatch.setattr(native, "LLM", creating)
    monkeypatch.setattr(native.Model, "evaluate", evaluating)
    loading = {"batch_size": 3, "threads": 1, "context_length": 99, "mmap": False, "mlock": True}
    sampling = {"top_k": 7, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.3, "seed": 4}
    sampling |= {"last_n_tokens": 5, "stop": ["zzz"]}
    config = {
        **loading,
        **sampling,
        "max_new_tokens": 5,
        "stream": True,
        "reset": True,
        "gpu_layers": 0,
    }
    with CTransformers(**engine.load_options(), config=config, lib="basic") as llm:
        assert llm.model_dump().items() >= {**sampling, "max_tokens": 5, "streaming": True}.items()
        assert info(llm, "Hi")["usage_metadata"]["output_tokens"] == 5
    assert seen.items() >= loading.items() and "basic" in seen["lib"]


def test_minus_one_means_unset_and_wrong_keys_are_refused(engine):
    unset = dict.fromkeys(["seed", "threads", "context_length", "last_n_tokens"], -1)
    assert engine.llm(config=unset) == engine.llm()
    for options, match in (
        ({"config": {"max_new_token": 1}}, "Did you mean 'max_new_tokens'"),
        ({"config": {"max_new_tokens": 1}, "max_tokens": 2}, "both 1 and 2"),
        ({"config": {"context_length": 2000}}, "1024 positions"),
        ({"config": {"gpu_layers": 1}, "lib": "absent.so"}, "cannot be loaded"),
        ({"model_type": "gpt9"}, "It has: gpt2"),
        ({"model_type": None}, "Set `model_type`"),
        ({"max_batch_size": 4}, "one request at a time"),
    ):
        with pytest.raises(ValidationError, match=match):
            engine.llm(**options)
    with pytest.raises(ValidationError, match="messages"):
        ChatCTransformers(**engine.load_options(), config={"reset": False})


def test_reset_false_continues_only_that_objects_text(engine, llm):
    with engine.llm(config={"reset": False}, max_tokens=4) as going_on:
        first = going_on.invoke("Sam, Tom, Sam,")
        with going_on.model_copy() as other, pickle.loads(pickle.dumps(other)) as third:
            assert other.invoke("1, 2, 3,") == third.invoke("1, 2, 3,") == " 4, 5,"
        second = "".join(going_on.stream(" Tom"))
        assert second == llm.invoke(f"Sam, Tom, Sam,{first} Tom", max_tokens=4)
        assert second != llm.invoke(" Tom", max_tokens=4)


def test_prefix_is_reused_after_going_back(llm, steps):
    shared = "A long shared beginning. " * 10
    llm.invoke(shared + "One end")
    steps.clear()
    usage = info(llm, shared + "Another", max_tokens=1)["usage_metadata"]
    assert usage["input_token_details"]["cache_read"] == usage["input_tokens"] - 1
    assert [len(entry.tokens) for step in steps for entry in step] == [1]


def test_folder_with_config_and_model_file(tmp_path):
    (tmp_path / "weights.bin").symlink_to(gpt2_ggml())
    (tmp_path / "small.bin").write_bytes(b"lmgg")
    defaults = {"task_specific_params": {"text-generation": {"top_k": 1}}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **defaults}))
    with CTransformers(
        model=tmp_path, model_file="weights.bin", temperature=9, max_tokens=4
    ) as llm:
        assert llm.invoke("1, 2, 3,") == " 4, 5,"
    with pytest.raises(ModelNotFoundError, match=r"small\.bin, weights\.bin"):
        CTransformers(model=tmp_path, model_file="other.bin")


def test_files_for_another_engine_or_type(engine):
    with pytest.raises(ModelInvalidRequestError, match="LlamaCpp"):
        CTransformers(model=gguf(SMALL))
    with pytest.raises(ModelInvalidRequestError, match="CTransformers"):
        LlamaCpp(model=gpt2_ggml())
    with pytest.raises(ModelInvalidRequestError, match="model_type='gptj'"):
        engine.llm(model_type="gptj")
