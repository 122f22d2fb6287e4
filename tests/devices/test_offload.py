"""Layers on two real devices give the CPU's logits, and go where the plan says."""

import re
from functools import partial

import numpy as np
import pytest

from langchain_localllm import ChatLlamaCpp, LlamaCpp, LlamaCppCrossEncoder, LlamaCppEmbeddings
from langchain_localllm._engines.llama_cpp import devices, footprint
from langchain_localllm._engines.llama_cpp.planning import GIB, GPU_MARGIN, MIB
from tests.integration.test_speedups import SENTENCE
from tests.support import rpc
from tests.support.engines import assert_same_but_for_a_tie, info
from tests.support.models import EMBEDDER, SMALL, gguf
from tests.support.pictures import about, noise, tiny_seeing, with_projector
from tests.support.rerankers import one_type_gguf
from tests.support.tiny import tiny_gguf

EXACT = {"type_k": "f32", "type_v": "f32", "flash_attn": False, "n_ctx": 2048}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
ON_CPU = {"n_gpu_layers": 0, "prefix_cache_bytes": 0}
SPLIT = {"model_kwargs": {"tensor_split": [1, 1]}}
PLACEMENTS = {"all": {}, "some": {"n_gpu_layers": 2}, "split": SPLIT}
# A plain cache, a sliding window and a recurrent state, of which the last two need snapshots.
CASES = [
    *((name, place) for name in ("llama", "exaone4", "lfm2") for place in PLACEMENTS.values()),
    ("qwen3_moe", {"n_cpu_moe": 2}),
    ("qwen3_moe", {"n_cpu_moe": 1, **SPLIT}),
]
assert_close = partial(assert_same_but_for_a_tie, tolerance=0.01)


@pytest.fixture(autouse=True)
def gpus(caplog):
    caplog.set_level("DEBUG", "langchain_localllm")
    return rpc.add_gpus()


@pytest.fixture
def free(gpus, monkeypatch):
    """The MiB that each device has beyond the margin. An RPC device would report the host's."""
    sizes = [1024, 1024]
    reported = lambda gpu: GPU_MARGIN + int(sizes[gpus.index(gpu)] * MIB)  # noqa: E731
    monkeypatch.setattr(devices, "reported_free_bytes", reported)
    return sizes


def plan_of(model):
    return model._session.lease().info.memory


def cached(result):
    return result["usage_metadata"]["input_token_details"]["cache_read"]


def last_load(caplog):
    """What llama.cpp has logged since it began the last load, which is the real one."""
    return caplog.text.rpartition("loaded meta data")[2]


def layers_by_device(caplog):
    names = re.findall(r"layer +\d+ assigned to device (\w+)", last_load(caplog))
    return {name: names.count(name) for name in names}


@pytest.mark.parametrize(("name", "placement"), CASES, ids=str)
def test_batches_forks_snapshots_and_the_disk_give_the_cpus_logits(name, placement, tmp_path):
    options = {"model": tiny_gguf(name), **EXACT, **GREEDY}
    prompts = [f"{SENTENCE * 8}Question {n}: {'why ' * (20 + n)}" for n in range(6)]
    with LlamaCpp(**options, **ON_CPU) as cpu:
        expected = [info(cpu, prompt) for prompt in prompts]
    with LlamaCpp(**options, **placement, prefix_cache_dir=tmp_path) as llm:
        assert plan_of(llm).gpu_bytes
        results = [one.generation_info for [one] in llm.generate(prompts[:4]).generations]
        results.append(info(llm, prompts[4]))
    with LlamaCpp(**options, **placement, prefix_cache_dir=tmp_path) as restarted:
        results.append(info(restarted, prompts[5]))
    assert all(cached(result) > 100 for result in results[1:])
    for one, other in zip(expected, results, strict=True):
        assert_close(one, other)


@pytest.mark.parametrize("placement", [{"n_gpu_layers": 12}, SPLIT], ids=str)
def test_real_weights_with_a_draft_model_give_the_cpus_logits(placement, steps):
    options = {"model": gguf(SMALL, "f32"), **EXACT, **GREEDY, "max_tokens": 16}
    with LlamaCpp(**options, **ON_CPU) as cpu:
        expected = info(cpu, "The days of the week are Monday,", speculate=False)
    steps.clear()
    with LlamaCpp(**options, **placement, draft_model=gguf(SMALL)) as llm:
        assert_close(expected, info(llm, "The days of the week are Monday,"))
    assert len(steps) < 12


def test_model_that_fits_goes_on_the_first_gpu_and_opens_no_other(gpus, caplog):
    with LlamaCpp(model=gguf(SMALL)) as llm:
        assert plan_of(llm).devices == (gpus[0].name,)
    assert layers_by_device(caplog) == {gpus[0].name: 31}
    assert f"using device {gpus[1].name}" not in last_load(caplog)


def test_small_cards_get_what_they_hold(gpus, free, caplog):
    free[:] = [300, 250]
    with LlamaCpp(model=gguf(SMALL, "f32"), n_ctx=2048, temperature=0, max_tokens=1) as llm:
        assert llm.invoke("The capital of France is") == " Paris"
        plan = plan_of(llm)
    assert plan.devices == (gpus[0].name, gpus[1].name, "CPU")
    pattern = r"RPC0\[(\S+)\] +(?:model|KV|compute) buffer size = +([\d.]+)"
    taken = {}
    for address, size in re.findall(pattern, last_load(caplog)):
        taken[address] = taken.get(address, 0) + float(size)
    first, second = taken.values()
    # The plan also charges each card for the logits, and for a layer copied from the host.
    assert 200 < first < 300 and 150 < second < 250
    assert 1 <= plan.gpu_bytes / MIB / (first + second) < 1.3


@pytest.mark.parametrize("cls", [LlamaCpp, LlamaCppEmbeddings])
def test_without_gpu_layers_no_device_is_touched(cls, monkeypatch, caplog):
    monkeypatch.setattr(devices, "reported_free_bytes", lambda gpu: pytest.fail("It was asked."))
    cls(model=tiny_gguf("llama"), n_gpu_layers=0).close()
    assert "assigned to device CPU" in caplog.text and "RPC" not in caplog.text


def test_wrong_main_gpu_is_named():
    with pytest.raises(ValueError, match="main_gpu=2, but there are 2"):
        LlamaCpp(model=tiny_gguf("llama"), model_kwargs={"split_mode": 0, "main_gpu": 2})


def test_main_gpu_takes_the_whole_model(gpus, caplog):
    with LlamaCpp(model=tiny_gguf("llama"), model_kwargs={"split_mode": 0, "main_gpu": 1}) as llm:
        assert plan_of(llm).devices == (gpus[1].name,) == tuple(layers_by_device(caplog))


@pytest.mark.parametrize(("room", "place"), [((1024, 1024), 0), ((0, 1024), 1), ((0, 0), None)])
def test_encoders_beside_a_chat_model_go_where_there_is_room(gpus, free, caplog, room, place):
    texts, pair = ["A cat.", "Two dogs ran off."], ("Who ran?", "Two dogs ran off.")
    embedder, reranker = {"model": gguf(EMBEDDER, "f32")}, {"model": one_type_gguf()}
    with LlamaCppEmbeddings(**embedder, n_gpu_layers=0) as cpu:
        vectors = cpu.embed_documents(texts)
    with LlamaCppCrossEncoder(**reranker, n_gpu_layers=0) as cpu:
        scores = cpu.score([pair])
    with ChatLlamaCpp(model=tiny_gguf("llama"), n_ctx=256, **GREEDY) as chat:
        before, free[:] = chat.invoke("Hi").text, room
        with LlamaCppEmbeddings(**embedder) as embeddings:
            assert [*layers_by_device(caplog)] == ["CPU" if place is None else gpus[place].name]
            np.testing.assert_allclose(embeddings.embed_documents(texts), vectors, atol=2e-3)
        with LlamaCppCrossEncoder(**reranker) as scorer:
            assert [*layers_by_device(caplog)] == ["CPU" if place is None else gpus[place].name]
            assert scorer.score([pair]) == pytest.approx(scores, abs=2e-3)
        assert chat.invoke("Hi").text == before


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_projector_on_the_first_gpu_gives_the_cpus_logits(gpus, name, caplog):
    options = {"model": with_projector(tiny_seeing(name)), **EXACT, **GREEDY}
    question = [about("What is it?", noise(0))]
    with ChatLlamaCpp(**options, **ON_CPU) as cpu:
        expected = cpu.invoke(question).response_metadata
    assert "RPC" not in caplog.text
    with ChatLlamaCpp(**options, **SPLIT) as chat:
        assert_close(expected, chat.invoke(question).response_metadata)
    assert re.search(r"mtmd_backends: using RPC", caplog.text)


def test_projectors_room_is_kept_from_later_models_until_it_closes(gpus, free, monkeypatch):
    monkeypatch.setattr(footprint, "_MOST_PATCHES", 2 * 10**5)
    with ChatLlamaCpp(model=with_projector(tiny_seeing("qwen3_5")), n_ctx=256):
        assert gpus[0].free_bytes() < 2 * GIB - 100 * MIB and gpus[1].free_bytes() == 2 * GIB
    assert gpus[0].free_bytes() == 2 * GIB


def test_projector_whose_room_was_taken_runs_on_the_cpu(free, caplog):
    with ChatLlamaCpp(model=with_projector(tiny_seeing("gemma3")), **GREEDY) as chat:
        free[0] = -GPU_MARGIN / MIB
        with pytest.warns(UserWarning, match="no room for the projector"):
            assert chat.invoke([about("?", noise(0))]).text
    assert "mtmd_backends: using CPU" in caplog.text


def test_second_context_shares_the_weights_and_their_split(gpus, free, caplog):
    free[:] = [130, 1024]
    with LlamaCpp(model=gguf(SMALL), n_ctx=2048) as first:
        caplog.clear()
        with LlamaCpp(model=gguf(SMALL), n_ctx=256, temperature=0, max_tokens=1) as second:
            assert second.invoke("The capital of France is") == " Paris"
            assert plan_of(second).devices == plan_of(first).devices
            assert plan_of(second).gpu_bytes < plan_of(first).gpu_bytes - 100 * MIB
