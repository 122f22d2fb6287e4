"""A build whose AMX kernels crash still answers. These run on any CPU, with a stand-in crash."""

import subprocess
import sys
import warnings

import pytest

from langchain_localllm import LlamaCpp, LlamaCppEmbeddings
from langchain_localllm._engines import hardware
from langchain_localllm._engines.llama_cpp import amx, ggml, native
from tests.support.tiny import tiny_gguf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux is probed.")


@pytest.fixture
def repacking(monkeypatch):
    """On a CPU and a build that have AMX: whether each load from now on may use it."""
    native.initialize()
    seen, load = [], native.lib.llama_model_load_from_file

    def recording(path, parameters):
        seen.append(parameters.use_extra_bufts)
        return load(path, parameters)

    monkeypatch.setattr(native.lib, "llama_model_load_from_file", recording)
    monkeypatch.setattr(hardware, "has_amx", lambda: True)
    monkeypatch.setattr(amx, "_is_built_in", lambda: True)
    amx.is_broken.cache_clear()
    yield seen
    amx.is_broken.cache_clear()


def warnings_of_two_models():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"model": tiny_gguf("llama"), "n_ctx": 72, "n_gpu_layers": 0}
        with LlamaCpp(**options, max_tokens=2) as llm, LlamaCppEmbeddings(**options) as embeddings:
            assert llm.invoke("Hi") and embeddings.embed_query("Hi")
    return [str(warning.message) for warning in caught]


def test_broken_build_answers_and_warns_once_with_the_cure(repacking, monkeypatch, tmp_path):
    (crash := tmp_path / "crash.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setattr(amx, "_PROBE", crash)
    [message] = warnings_of_two_models()
    assert 'CXXFLAGS="-fno-tree-dse -fno-dse" pip install' in message
    assert "--no-cache-dir" in message and repacking and not any(repacking)


def test_sound_build_keeps_its_kernels(repacking):
    assert not warnings_of_two_models() and repacking and all(repacking)


def test_probe_runs_the_kernels_of_a_buffer_type():
    native.initialize()
    command = [
        sys.executable,
        amx._PROBE,
        ggml.FOLDER,
        "AMX" if amx._is_built_in() else "CPU_REPACK",
    ]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "multiplied\n"
