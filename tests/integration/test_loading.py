"""What a model's files say about it, and what users are told when they are wrong."""

import json
import logging
import shutil
import subprocess
import sys

import gguf as gguf_format
import huggingface_hub
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.chat_models import init_chat_model
from langchain_core.exceptions import (
    ModelConnectionError,
    ModelInvalidRequestError,
    ModelNotFoundError,
)
from pydantic import ValidationError

from langchain_localllm import (
    ChatHuggingFace,
    ChatLlamaCpp,
    HuggingFacePipeline,
    LlamaCpp,
    register,
)
from langchain_localllm._engines.llama_cpp import native, rpc
from tests.support.engines import LLAMA_CPP, TRANSFORMERS
from tests.support.models import NO_TEMPLATE, SMALL, checkpoint, convert, gguf
from tests.support.tiny import tiny_checkpoint, tiny_gguf


@pytest.fixture(params=[LLAMA_CPP, TRANSFORMERS], ids=lambda engine: engine.name)
def engine(request):
    return request.param


def edited_copy(tmp_path, file, **changes):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "мой model")
    (folder / file).write_text(json.dumps({**json.loads((folder / file).read_text()), **changes}))
    return folder


def test_model_for_the_other_engine():
    with pytest.raises(ModelInvalidRequestError, match="ChatLlamaCpp"):
        ChatHuggingFace(model=gguf(SMALL))
    with pytest.raises(ModelNotFoundError, match="ChatLlamaCpp"):
        ChatHuggingFace(model=gguf(SMALL).parent)
    with pytest.raises(ModelNotFoundError, match="ChatHuggingFace"):
        ChatLlamaCpp(model=checkpoint(SMALL))


def test_unknown_architecture(tmp_path):
    writer = gguf_format.GGUFWriter(tmp_path / "m.gguf", "novel")
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    with pytest.raises(ModelInvalidRequestError, match=r"novel.*upgrade"):
        LlamaCpp(model=tmp_path / "m.gguf")
    with pytest.raises(ModelInvalidRequestError, match=r"Upgrade transformers.*novel"):
        HuggingFacePipeline(model=edited_copy(tmp_path, "config.json", model_type="novel"))


@pytest.mark.parametrize("size", [1000, 20_000_000])
def test_cut_gguf(tmp_path, size):
    with gguf(SMALL).open("rb") as whole:
        (tmp_path / "m.gguf").write_bytes(whole.read(size))
    with pytest.raises(ModelInvalidRequestError, match=r"ownload it again"):
        LlamaCpp(model=tmp_path / "m.gguf")


def test_checkpoint_with_missing_weights(tmp_path):
    with pytest.raises(ModelInvalidRequestError, match="lacks 9 of the weights"):
        HuggingFacePipeline(model=edited_copy(tmp_path, "config.json", num_hidden_layers=3))


def test_model_without_a_template_needs_one():
    with pytest.raises(ValidationError, match=r"chat_template.*chatml"):
        ChatHuggingFace(model=NO_TEMPLATE)
    with ChatHuggingFace(model=NO_TEMPLATE, chat_template="vicuna") as chat:
        assert chat.invoke("Hi", choices=["Hello"]).text == "Hello"


def test_model_kwargs_reach_llama_cpp():
    options = {"model": gguf(SMALL), "n_ctx": 128, "max_tokens": 8, "temperature": 0}
    with (
        LlamaCpp(**options) as plain,
        LlamaCpp(**options, model_kwargs={"rope_freq_base": 2.0}) as bent,
    ):
        assert plain.invoke("The capital of France is") != bent.invoke("The capital of France is")
    with pytest.raises(ValidationError, match="Did you mean 'rope_freq_base'"):
        LlamaCpp(**options, model_kwargs={"rope_freq_bas": 2.0})


def test_rpc_servers_on_a_build_without_them_give_the_command(monkeypatch):
    native.initialize()
    monkeypatch.setattr(rpc, "function", lambda *_: lambda *_: None)  # It finds no such back end.
    with pytest.raises(ImportError, match=r"DGGML_RPC=on.*pip install --force-reinstall"):
        LlamaCpp(model=tiny_gguf("llama"), rpc_servers=["127.0.0.1:1"])


def test_unset_option_takes_the_models_own_default(engine, tmp_path):
    model = folder = edited_copy(tmp_path, "generation_config.json", do_sample=True, top_k=1)
    if engine.name == "llamacpp":
        convert(folder, model := tmp_path / "模型 without a suffix")
    with engine.llm(model=model, temperature=5, max_tokens=6) as llm:
        assert (
            llm.invoke("Hi")
            == llm.invoke("Hi", temperature=0)
            != llm.invoke("Hi", top_k=40, seed=1)
        )


def test_repo_and_quantisation_from_the_hub_cache(tmp_path, monkeypatch):
    repo = tmp_path / "models--owner--tiny-GGUF"
    snapshot = repo / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True), (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(snapshot.name)
    (snapshot / "tiny-Q8_0.gguf").symlink_to(gguf(SMALL))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with LlamaCpp(model="owner/tiny-GGUF:Q8_0", n_ctx=64, temperature=0, max_tokens=1) as llm:
        assert llm.invoke("The capital of France is") == " Paris"
    for cls, model in ((LlamaCpp, "owner/tiny-GGUF:Q2_K"), (HuggingFacePipeline, "owner/absent")):
        with pytest.raises(ModelConnectionError, match="cache"):
            cls(model=model)


def test_report_for_a_bug():
    command = [sys.executable, "-m", "langchain_localllm", gguf(SMALL), "n_ctx=300"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for fact in ("llama-cpp-python", "cores", "ChatLlamaCpp", "300 tokens", "generic", "Reasoning"):
        assert fact in report


def test_model_strings():
    register()
    name = f"localllm:{gguf(SMALL)}"
    with init_chat_model(name, temperature=0, max_tokens=20) as chat:
        assert "Paris" in chat.invoke("What is the capital of France?").text
        brief = wrap_model_call(
            lambda call, run: run(call.override(model_settings={"max_tokens": 2}))
        )
        state = create_agent(name, middleware=[brief]).invoke({"messages": ["Hi"]})
    assert state["messages"][-1].response_metadata["model_provider"] == "llamacpp"


def test_handler_that_also_serves_transformers_still_gets_our_records(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    caplog.set_level("DEBUG", "langchain_localllm")
    HuggingFacePipeline(model=tiny_checkpoint("phi3")).close()
    LlamaCpp(model=tiny_gguf("phi3")).close()
    assert "kv_cache" in caplog.text
