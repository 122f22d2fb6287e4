"""A missing engine, or one that cannot use the GPU, names the command for this machine."""

import sys
import warnings

import pytest

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp
from langchain_localllm._cli import report
from langchain_localllm._engines import hardware, install, spec
from tests.support.processes import ROOT


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine by what its tools print."""

    def describe(gpu=None, *, driver="12.8", toolkit="", card="8.6", python=12, windows=False):
        nvidia = {
            ("nvidia-smi", "-L"): "GPU 0: NVIDIA GeForce",
            ("nvidia-smi",): f"| Driver Version: 570.86    CUDA Version: {driver}   |",
            ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"): f"9.0\n{card}",
            ("nvcc", "--version"): toolkit and f"Cuda compilation tools, release {toolkit}, V1",
        }
        printed = {"NVIDIA": nvidia, "AMD": {("rocminfo",): "gfx1100"}}.get(gpu, {})
        monkeypatch.setattr(hardware, "_run_command", lambda *command: printed.get(command, ""))
        monkeypatch.setattr(hardware, "is_apple_silicon", lambda: gpu == "Apple")
        monkeypatch.setattr(hardware, "is_windows", lambda: windows)
        monkeypatch.setattr(hardware, "has_amx", lambda: False)
        monkeypatch.setattr(install, "sys", type(sys)("sys"))
        install.sys.version_info = (3, python, 0)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return describe


@pytest.mark.parametrize(
    ("facts", "wheel"),
    [
        ({}, "cpu"),
        ({"python": 14}, "cpu"),
        ({"gpu": "Apple"}, "metal"),
        ({"gpu": "AMD"}, "rocm72"),
        ({"gpu": "AMD", "windows": True}, "hip-radeon"),
        ({"gpu": "NVIDIA"}, "cu125"),
        ({"gpu": "NVIDIA", "driver": "13.1"}, "cu130"),
        ({"gpu": "NVIDIA", "driver": "13.2", "toolkit": "12.4"}, "cu124"),
        ({"gpu": "NVIDIA", "driver": "13.0", "card": "6.1"}, "cu125"),
        ({"gpu": "NVIDIA", "driver": "12.0"}, "cu118"),
    ],
)
def test_wheel_suits_the_gpu(machine, facts, wheel):
    machine(**facts)
    for command in (install.command_for("llamacpp"), install.reinstall_llama_cpp()):
        assert command.startswith("pip install ") and command.endswith(f"/whl/{wheel}")


@pytest.mark.parametrize(
    ("facts", "start"),
    [
        ({"gpu": "NVIDIA", "python": 13}, 'CMAKE_ARGS="-DGGML_CUDA=on" pip'),
        ({"gpu": "NVIDIA", "card": "5.2"}, 'CMAKE_ARGS="-DGGML_CUDA=on" pip'),
        ({"gpu": "NVIDIA", "python": 13, "windows": True}, '$env:CMAKE_ARGS="-DGGML_CUDA=on"; pip'),
        ({"gpu": "Apple", "python": 13}, 'CMAKE_ARGS="-DGGML_METAL=on" pip'),
    ],
)
def test_without_a_wheel_it_is_compiled_in_this_systems_shell(machine, facts, start):
    machine(**facts)
    assert install.command_for("llamacpp") == f'{start} install ".[llamacpp]"'


@pytest.mark.parametrize(
    ("facts", "build"),
    [
        ({"gpu": "NVIDIA"}, "cu126"),
        ({"gpu": "NVIDIA", "driver": "13.0"}, "cu130"),
        ({"gpu": "NVIDIA", "driver": "13.0", "card": "6.1"}, "cu126"),
        ({"gpu": "AMD"}, "rocm7.2"),
    ],
)
def test_torch_suits_the_gpu(machine, facts, build):
    machine(**facts)
    assert install.reinstall_torch().endswith(f"/whl/{build}")


def test_readme_and_extra_agree_with_the_commands(machine):
    readme = (ROOT / "README.md").read_text("utf-8")
    for facts in ({}, {"gpu": "Apple"}, {"gpu": "NVIDIA"}, {"gpu": "NVIDIA", "driver": "13.0"}):
        machine(**facts)
        assert f"`{install.command_for('llamacpp')}`" in readme
    assert f"`{install.reinstall_torch()}`" in readme
    assert install._LLAMA_CPP in (ROOT / "pyproject.toml").read_text("utf-8")


def test_missing_engine_gives_the_command_in_its_error_and_in_the_report(machine, monkeypatch):
    machine("NVIDIA", windows=True)
    for module in (spec, report):
        monkeypatch.setattr(module, "is_installed", lambda module: False)
    lines = dict(report.machine())
    for cls, extra, end in (
        (ChatLlamaCpp, "llamacpp", "cu125"),
        (ChatHuggingFace, "transformers", "cu126"),
    ):
        with pytest.raises(ImportError, match=f"/whl/{end}"):
            cls(model="/no/such/model")
        assert f"/whl/{end}" in lines[f"To add {extra}"]


@pytest.fixture(params=["llama_cpp", "torch"])
def build(request, monkeypatch):
    """An engine's name, its function that warns, and one that says whether it sees a GPU."""
    pytest.importorskip(request.param)
    if request.param == "torch":
        from langchain_localllm._engines.transformers import placement as module

        def sees(gpu):
            monkeypatch.setattr(module, "choose_device_map", lambda: "auto" if gpu else "cpu")
    else:
        from langchain_localllm._engines.llama_cpp import loading as module

        def sees(gpu):
            monkeypatch.setattr(module.devices, "has_gpu", lambda: gpu)

    module.warn_once_of_unused_gpu.cache_clear()
    return request.param, module.warn_once_of_unused_gpu, sees


def warnings_of(warn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn(), warn()
    return [str(warning.message) for warning in caught]


def test_gpu_that_the_build_cannot_use_warns_once_with_a_wheel(machine, build):
    name, warn, sees = build
    machine("NVIDIA", windows=True), sees(False)
    [message] = warnings_of(warn)
    command = message.partition("run: ")[2]
    assert command.startswith("pip install --force-reinstall") and "/whl/cu12" in command
    assert dict(report._install_advice())[f"GPU for {name}"].endswith(command)


@pytest.mark.parametrize("case", ["no GPU", "in use", "hidden"])
def test_no_warning_without_an_unused_gpu(machine, build, case, monkeypatch):
    _, warn, sees = build
    machine(None if case == "no GPU" else "NVIDIA"), sees(case == "in use")
    if case == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert not warnings_of(warn)
