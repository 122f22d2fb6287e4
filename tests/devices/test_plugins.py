"""A library of the user's own whose back ends are plug-ins, as in llama.cpp's official builds."""

import shutil

import pytest

from langchain_localllm._engines.llama_cpp import ggml, native
from tests.support.models import made_once
from tests.support.processes import assert_runs
from tests.support.rpc import compile_library
from tests.support.tiny import tiny_gguf

_CPU_PLUGIN = """
#include "ggml-cpu.h"
extern "C" int ggml_backend_score() { return 1; }
extern "C" ggml_backend_reg_t ggml_backend_init() { return ggml_backend_cpu_reg(); }
"""


def _build(folder):
    """Compile a registry that has no back end built in, and the CPU's as a plug-in."""
    folder.mkdir()
    compile_library(folder / "registry", ["ggml-backend-reg.cpp", "ggml-backend-dl.cpp"], "-ldl")
    (folder / "cpu.cpp").write_text(_CPU_PLUGIN)
    compile_library(folder / "plugin", [folder / "cpu.cpp"], "-lggml-cpu", "-Wl,-rpath,$ORIGIN")


@pytest.fixture
def library(tmp_path, monkeypatch):
    parts = made_once(f"ggml-plugins-{native.RELEASE}", _build)
    folder = shutil.copytree(ggml.FOLDER, tmp_path / "lib")
    versioned = [*folder.glob("libggml.so*")]
    shutil.copy(parts / "registry", folder / "registry")
    for file in versioned:
        file.unlink()
        file.symlink_to("registry")
    shutil.copy(parts / "plugin", folder / "libggml-cpu-test.so")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(folder))
    return folder


def test_plugins_beside_the_library_are_loaded(library):
    assert_runs(f"""
        from langchain_localllm import LlamaCpp
        assert LlamaCpp(model={str(tiny_gguf("llama"))!r}, max_tokens=2).invoke("Hi")
    """)


def test_plugins_in_the_working_directory_are_not(library, tmp_path):
    shutil.move(library / "libggml-cpu-test.so", tmp_path)
    assert_runs(f"""
        import os, pytest
        from langchain_localllm import LlamaCpp
        os.chdir({str(tmp_path)!r})
        with pytest.raises(ImportError, match="has no back end"):
            LlamaCpp(model={str(tiny_gguf("llama"))!r})
        assert "libggml-cpu-test" not in open("/proc/self/maps").read()
    """)
