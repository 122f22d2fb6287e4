"""Fitting large GGUF models to machines other than this one, from llama.cpp's own figures."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import llama_cpp
import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ValidationError

from langchain_localllm import LlamaCpp
from langchain_localllm._engines.llama_cpp import footprint, loading, native, parameters, placement
from langchain_localllm._engines.llama_cpp.context import Context
from langchain_localllm._engines.llama_cpp.planning import (
    GIB,
    GPU_MARGIN,
    MIB,
    Layout,
    Memory,
    Overrides,
    missing_host_bytes,
    plan_for,
)
from langchain_localllm._engines.llama_cpp.spec import LlamaCppOptions
from tests.support.engines import info
from tests.support.models import SMALL, gguf
from tests.support.shapes import SHAPES, hollow_gguf
from tests.support.tiny import tiny_gguf

DEFAULTS = LlamaCppOptions(model="m")


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    native.initialize()
    folder = tmp_path_factory.mktemp("hollow")
    return cache(lambda name: hollow_gguf(name, folder))


@pytest.fixture(scope="module")
def measured(hollow):
    @cache
    def measure(name, **options):
        path, own = hollow(name), LlamaCppOptions(model="m", **options)
        return footprint.measure(path, native.read_metadata(path), own, on_gpu=True)

    return measure


@dataclass(eq=False)
class Card:
    """Stands for a `Device` in what only plans."""

    free: int
    connection: object = None
    is_integrated: bool = False

    def free_bytes(self):
        return self.free


def on_gpus(*gigabytes):
    return Memory(32 * GIB, [int(size * GIB) for size in gigabytes])


def logged(pattern, lines):
    return sum(float(m[1]) * MIB for line in lines if (m := re.search(pattern, line)))


def context_log(weights, layout, *, on_gpu):
    context = Context(weights, parameters.for_context(DEFAULTS, layout, on_gpu=on_gpu))
    context.close()
    return context.log


def engines_own(path, plan):
    """The total, and the experts that it moves, of a load with the planned parameters."""
    trial = {"no_alloc": True, **native.load_mode(use_mmap=False, use_mlock=False)}
    planned = parameters.for_model(DEFAULTS, plan, [Card(0)])
    with native.recorded_log() as lines:
        weights = native.Weights(path, {**planned, **trial, "devices": ()})
    lines += context_log(weights, plan.layout, on_gpu=True)
    buffers = logged(r"(?:llama_kv_cache:|compute buffer) size = +([\d.]+)", lines)
    moved = logged(r"_exps\.weight \((\d+) MiB.*overridden", lines)
    return llama_cpp.llama_model_size(weights.handle) + buffers, moved


@pytest.mark.parametrize("gigabytes", [8, 12, 24])
@pytest.mark.parametrize("name", SHAPES)
def test_plan_fits_and_agrees_with_the_engine(hollow, measured, name, gigabytes):
    plan = plan_for(measured(name), on_gpus(gigabytes), Overrides())
    total, moved = engines_own(hollow(name), plan)
    assert plan.n_gpu_layers == -1 and plan.layout.kv_tokens >= plan.layout.n_ctx >= 16384
    assert plan.gpu_bytes + plan.host_weights + plan.host_buffers == pytest.approx(total, rel=0.1)
    inputs = sum(size for n, size in measured(name).tensors.items() if "token_embd" in n)
    on_gpu = total - moved - inputs
    assert on_gpu < gigabytes * GIB and plan.gpu_bytes < gigabytes * GIB
    assert bool(moved) == bool(plan.n_cpu_moe) == (total - inputs > gigabytes * GIB - GPU_MARGIN)
    assert not moved or on_gpu > 0.75 * gigabytes * GIB


def test_cost_of_a_token(measured):
    assert measured("llama-8b").token_bytes == 32 * 2 * 1024 * 2
    assert measured("deepseek-v2-lite").token_bytes == 27 * 576 * 2  # It keeps no values.
    assert measured("gemma4-e4b").token_bytes == 4 * 2 * 1024 * 2  # Of 7 such layers, 3 share.


def test_figures_are_those_of_a_real_load():
    path, layout = gguf(SMALL), Layout(4096, 4096, 4, 6)
    native.initialize()
    asked = footprint.measure(path, native.read_metadata(path), DEFAULTS, on_gpu=False)
    with native.recorded_log() as lines:
        weights = native.Weights(path, {})
    lines += context_log(weights, layout, on_gpu=False)
    buffers = asked.buffers(layout)
    total = sum(asked.tensors.values()) + sum(buffers.caches) + buffers.compute
    real = logged(r"(?:model|KV|compute) buffer size = +([\d.]+)", lines)
    assert total == pytest.approx(real, rel=0.02)


def test_layers_leave_only_after_all_experts(measured):
    plan = plan_for(measured("qwen3-30b-a3b"), on_gpus(2.5), Overrides())
    assert plan.n_cpu_moe == 48 and 0 < plan.n_gpu_layers < 49


def test_full_offload_shrinks_the_context(measured):
    free, forced = (
        plan_for(measured("llama-8b"), on_gpus(6.5), Overrides(n_gpu_layers=n)) for n in (None, -1)
    )
    assert free.layout.n_ctx == 16384 and 0 < free.n_gpu_layers < 33
    assert forced.layout.n_ctx == 8192 and forced.gpu_bytes < 5.5 * GIB


def test_each_gpu_gets_the_layers_that_it_holds(measured):
    plan = plan_for(measured("qwen3-30b-a3b"), on_gpus(8, 8), Overrides())
    first, second = parameters.for_model(DEFAULTS, plan, [Card(0), Card(0)])["tensor_split"]
    assert plan.n_cpu_moe and first + second == 49 and first > second


@pytest.mark.parametrize(
    ("given", "gpus"),
    [({}, (8, 24)), ({"split_mode": 0, "main_gpu": 1}, (24,)), ({"tensor_split": [1, 1]}, (16,))],
)
def test_split_mode_decides_which_gpus_count(given, gpus):
    options = LlamaCppOptions(model="m", model_kwargs=given)
    assert tuple(placement.free_memory(options, [Card(8), Card(24)]).gpus) == gpus


@pytest.mark.parametrize(("free", "counts"), [((24, 24), [33, 0]), ((1, 24), [0, 33])])
def test_model_that_fits_takes_the_first_gpu_with_room_and_no_other(measured, free, counts):
    plan = plan_for(measured("llama-8b"), on_gpus(*free), Overrides())
    cards = [Card(0), Card(0)]
    assert plan.layers_by_gpu == counts
    assert parameters.for_model(DEFAULTS, plan, cards)["devices"] == [cards[counts.index(33)]]


def test_projector_is_charged_to_the_first_gpu_alone(measured):
    def counts(extra, *free):
        model = replace(measured("llama-8b"), extra_bytes=lambda _: extra * GIB)
        return plan_for(model, on_gpus(*free), Overrides(n_ctx=16384)).layers_by_gpu

    assert counts(2, 6, 8) == counts(0, 4, 8) != counts(0, 6, 8)


def test_rpc_devices_take_only_what_the_local_gpu_cannot(measured):
    def plan(local):
        memory = replace(on_gpus(24, local), remote=1)
        return plan_for(measured("llama-8b"), memory, Overrides(n_ctx=16384))

    assert plan(24).layers_by_gpu == [0, 33] and not plan(24).remote_bytes
    spilled = plan(6)
    assert spilled.n_gpu_layers == -1 and 0 < spilled.layers_by_gpu[0] < 16
    assert 4.5 * GIB < spilled.gpu_bytes - spilled.remote_bytes < 5 * GIB


@pytest.mark.parametrize("gigabytes", [3, 5, 7])
def test_each_gpu_keeps_a_gibibyte_free(measured, gigabytes):
    plan = plan_for(measured("llama-8b"), on_gpus(gigabytes), Overrides())
    assert (gigabytes - 1.3) * GIB < plan.gpu_bytes <= (gigabytes - 1) * GIB


def test_without_gpu_layers_no_gpu_is_asked_or_named(measured, monkeypatch):
    monkeypatch.setattr(placement.devices, "local_gpus", lambda: [Card(0)])
    assert not placement.find_gpus(LlamaCppOptions(model="m", n_gpu_layers=0))
    prefills_on_gpu = {"n_gpu_layers": 0, "model_kwargs": {"op_offload": True}}
    assert placement.find_gpus(LlamaCppOptions(model="m", **prefills_on_gpu))
    no_room = plan_for(measured("llama-8b"), on_gpus(1), Overrides())
    assert parameters.for_model(DEFAULTS, no_room, [Card(0)])["devices"] == []


@pytest.fixture
def mac(monkeypatch):
    """The memory of a 16 GiB Mac, where Metal reports its limit whatever other programs take."""

    def memory(available):
        monkeypatch.setattr(placement.hardware, "is_apple_silicon", lambda: True)
        monkeypatch.setattr(placement.hardware, "free_memory", lambda: available * GIB)
        return placement.free_memory(DEFAULTS, [Card(int(10.7 * GIB))])

    return memory


def test_plan_on_a_mac_follows_what_other_programs_leave(measured, mac):
    plans = {free: plan_for(measured("llama-8b"), mac(free), Overrides()) for free in (3, 6, 12)}
    assert [plan.layout.n_ctx for plan in plans.values()] == [2048, 8192, 32768]
    assert all(plan.n_gpu_layers == -1 for plan in plans.values())
    assert not missing_host_bytes(plans[6], mac(6))
    with pytest.warns(UserWarning, match="more memory than is free.*swapping"):
        placement._check_host_memory(Path("m"), plans[3], mac(3), is_mapped=False)
    too_large = plan_for(measured("qwen3-30b-a3b"), mac(6), Overrides())
    with pytest.raises(ModelInvalidRequestError, match="use_mmap=True"):
        placement._check_host_memory(Path("m"), too_large, mac(6), is_mapped=False)


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-20b", "llama-8b"])
def test_mapped_model_larger_than_memory_gets_a_context_for_an_agent(measured, mac, name):
    free = 5 if name != "llama-8b" else 4.6
    for memory in (Memory(int(free * GIB)), mac(free)):
        plan = plan_for(measured(name), memory, Overrides(is_mapped=True))
        assert plan.layout.n_ctx >= (8192 if name == "llama-8b" else 16384)
        assert missing_host_bytes(plan, memory)
        assert not missing_host_bytes(plan, memory, is_mapped=True)


def test_mapped_dense_model_that_fits_stays_in_memory(measured):
    plan = plan_for(measured("llama-8b"), Memory(6 * GIB), Overrides(is_mapped=True))
    assert plan == plan_for(measured("llama-8b"), Memory(6 * GIB), Overrides())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"rpc_servers": ["127.0.0.1"]}, "host:port"),
        ({"rpc_servers": ["127.0.0.1:70000"]}, "host:port"),
        ({"rpc_servers": ["a:1", "a:1"]}, "twice"),
        ({"rpc_servers": ["a:1"], "n_gpu_layers": 0}, "no server gets a layer"),
    ],
)
def test_wrong_rpc_servers_are_named(options, advice):
    with pytest.raises(ValidationError, match=advice):
        LlamaCppOptions(model="m", **options)


def test_what_else_takes_the_gpus_memory_is_counted(measured, hollow, monkeypatch):
    def layers(model):
        return plan_for(model, on_gpus(6.5), Overrides()).n_gpu_layers

    plain = measured("llama-8b")
    draft = loading._size_of_draft(gguf(SMALL), DEFAULTS)
    assert layers(measured("llama-8b", flash_attn=False)) < layers(plain)
    assert layers(replace(plain, extra_bytes=draft)) < layers(plain)
    assert layers(measured("llama-8b", type_k="q8_0", type_v="q8_0")) == -1


def test_unified_memory_is_not_counted_twice(measured):
    memory = Memory(6 * GIB, [int(6.5 * GIB)], unified=True)
    plan = plan_for(measured("llama-8b"), memory, Overrides())
    assert plan.n_gpu_layers == -1 and plan.gpu_bytes + plan.host_weights < 6 * GIB


@pytest.mark.parametrize(("gigabytes", "n_ctx"), [(4, 2048), (6, 8192), (8, 16384), (64, 32768)])
def test_context_follows_the_hosts_memory(measured, gigabytes, n_ctx):
    plan = plan_for(measured("llama-8b"), Memory(gigabytes * GIB), Overrides())
    assert (plan.layout.n_ctx, plan.n_gpu_layers) == (n_ctx, 0)


def test_what_the_user_sets_is_kept(measured):
    overrides = Overrides(n_ctx=100_000, n_gpu_layers=7, max_batch_size=3, prefix_cache_bytes=GIB)
    plan = plan_for(measured("llama-8b"), on_gpus(8), overrides)
    assert plan.layout == Layout(100_000, 108_192, 3, 5) and plan.n_gpu_layers == 7
    assert plan_for(measured("gpt-oss-20b"), on_gpus(24), Overrides(n_cpu_moe=5)).n_cpu_moe == 5


@pytest.mark.parametrize(
    ("options", "moved"), [({"n_cpu_moe": 1}, 3), ({"override_tensor": "up_exps=CPU"}, 2)]
)
def test_experts_are_moved_and_give_the_same_logits(caplog, options, moved):
    common = {"model": tiny_gguf("qwen3_moe"), "temperature": 0, "max_tokens": 6, "logprobs": 2}
    caplog.set_level("DEBUG", "langchain_localllm")
    with LlamaCpp(**common) as plain, LlamaCpp(**common, **options) as placed:
        assert info(placed, "Hi")["logprobs"] == info(plain, "Hi")["logprobs"]
    assert len({line for line in caplog.messages if "overridden to CPU" in line}) == moved


@pytest.mark.parametrize(
    ("text", "advice"), [("exps", "pattern and a place"), ("(=CPU", "regular"), ("a=GPU", "CPU")]
)
def test_wrong_override_is_named(text, advice):
    with pytest.raises(ValidationError, match=advice):
        LlamaCpp(model=tiny_gguf("qwen3_moe"), override_tensor=text)
