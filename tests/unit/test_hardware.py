"""Choices that depend on hardware which the test machine may not have."""

import pytest
import torch

from langchain_localllm._engines import hardware
from langchain_localllm._engines.transformers import placement


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "is_windows", lambda: False)

    def describe(physical, logical, *, apple="", quota=None):
        monkeypatch.setattr(
            hardware.psutil,
            "cpu_count",
            lambda logical_=True, **k: logical if k.get("logical", logical_) else physical,
        )
        monkeypatch.setattr(
            hardware.psutil.Process, "cpu_affinity", lambda self: range(logical), raising=False
        )
        monkeypatch.setattr(hardware, "is_apple_silicon", lambda: bool(apple))
        monkeypatch.setattr(hardware, "_run_command", lambda *command: apple)
        monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
        (tmp_path / "cpu.max").write_text(f"{quota or 'max'} 100000\n")
        return hardware.performance_cores()

    return describe


def test_threads_go_to_performance_cores(machine):
    assert machine(8, 16) == 8
    assert machine(8, 8) == 8
    assert machine(24, 32) == 8
    assert machine(14, 14, apple="10") == 10
    assert machine(32, 64, quota=250000) == 3


def test_windows_computes_on_efficiency_cores_too(machine, monkeypatch):
    monkeypatch.setattr(hardware, "is_windows", lambda: True)
    assert (machine(10, 12), machine(8, 16)) == (10, 8)


def test_containers_memory_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(hardware.psutil.Process().memory_info().rss + 10**8))
    assert 0 < hardware.free_memory() < 2 * 10**8


@pytest.mark.parametrize(
    ("device", "facts", "dtype"),
    [
        ("cpu", {}, torch.float32),
        ("cpu", {"fits": False}, torch.bfloat16),
        ("mps", {}, torch.bfloat16),
        ("auto", {}, torch.bfloat16),
        ("cuda:1", {"saved": torch.float16}, torch.float16),
        ({"a": "disk", "b": 0}, {"bf16": False}, torch.float16),
        ("auto", {"bf16": False, "gemma": True}, torch.float32),
        ("auto", {"bf16": False, "gemma": True, "fits": False}, torch.bfloat16),
        ("auto", {"quantised": True}, "auto"),
    ],
)
def test_dtype_suits_the_device(monkeypatch, device, facts, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: facts.get("bf16", True))
    assert placement.choose_device_map() == "auto"
    assert dtype == placement.choose_dtype(
        device,
        saved=facts.get("saved", torch.bfloat16),
        quantised=facts.get("quantised", False),
        overflows_float16=facts.get("gemma", False),
        parameters=lambda: 1 if facts.get("fits", True) else 10**12,
    )
