"""Which models go to MLX, and which of langchain-community's arguments it refuses. No MLX runs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from safetensors.numpy import save_file

from langchain_localllm import ChatMLX, MLXPipeline, load_chat_model
from langchain_localllm._engines import hardware
from langchain_localllm._engines import spec as engines
from langchain_localllm._engines.mlx import spec
from langchain_localllm._engines.registry import engine_for
from langchain_localllm._hub.sources import HubId


def checkpoint(folder, saved_by="pt", **config):
    save_file({"a": np.zeros(1)}, folder / "model.safetensors", {"format": saved_by})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def machine(monkeypatch):
    def machine(is_a_mac, release):
        found = [SimpleNamespace(version=release)] if release else []
        monkeypatch.setattr(hardware, "is_apple_silicon", lambda: is_a_mac)
        monkeypatch.setattr(spec, "distributions", lambda name: found)

    machine(False, None)
    return machine


@pytest.mark.parametrize(
    ("repo", "variant", "engine"),
    [
        ("mlx-community/Qwen3-4B-4bit", None, "mlx"),
        ("owner/Qwen3-4B-MLX-8bit", None, "mlx"),
        ("mlx-community/m-GGUF", None, "llamacpp"),
        ("mlx-community/m", "Q4_K_M", "llamacpp"),
        ("owner/xmlxl", None, "transformers"),
    ],
)
def test_repository_goes_by_its_name(machine, repo, variant, engine):
    assert engine_for(HubId(repo, variant)).name == engine


@pytest.mark.parametrize("marks", [{"saved_by": "mlx"}, {"quantization": {"bits": 4}}])
def test_mlx_checkpoint_asks_for_the_extra_if_that_is_missing(
    machine, marks, tmp_path, monkeypatch
):
    monkeypatch.setattr(engines, "is_installed", lambda module: False)
    with pytest.raises(ImportError, match=r"\[mlx\]"):
        load_chat_model(checkpoint(tmp_path, **marks))


@pytest.mark.parametrize(
    ("is_a_mac", "release", "engine"),
    [
        (True, "0.32.2", "mlx"),
        (True, "0.28.0", "transformers"),
        (True, None, "transformers"),
        (False, "0.32.2", "transformers"),
    ],
)
def test_plain_checkpoint_goes_to_mlx_on_a_mac_with_the_extra(
    machine, tmp_path, is_a_mac, release, engine
):
    machine(is_a_mac, release)
    for location in (checkpoint(tmp_path), HubId("owner/m", None)):
        assert engine_for(location).name == engine
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert engine_for(tmp_path).name == "transformers"


@pytest.mark.parametrize(
    ("cls", "arguments", "error"),
    [
        (MLXPipeline, {"pipeline_kwargs": {"formatter": print}}, "`formatter` cannot be used"),
        (MLXPipeline, {"pipeline_kwargs": {"verbose": True}}, "`verbose` cannot be used"),
        (MLXPipeline, {"pipeline_kwargs": {"min_tokens_to_keep": 2}}, "`min_tokens_to_keep`"),
        (MLXPipeline, {"pipeline_kwargs": {"tmp": 1}}, "no option 'tmp'"),
        (MLXPipeline, {"model_id": "owner/other"}, "model is given as both"),
        (ChatMLX, {"system_message": "Be brief."}, "first among the messages"),
        (ChatMLX, {"llm": object()}, "Import MLXPipeline from langchain_localllm"),
    ],
)
def test_old_argument_without_an_effect_is_refused(cls, arguments, error):
    with pytest.raises(ValidationError, match=error):
        cls(model="owner/m", **arguments)
