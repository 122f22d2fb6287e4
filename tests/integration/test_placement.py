"""transformers on devices that this machine lacks, with torch's probes stubbed."""

import threading

import pytest
import torch
import transformers
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm import HuggingFaceEmbeddings, HuggingFacePipeline
from langchain_localllm._engines import hardware
from langchain_localllm._engines.transformers import placement
from langchain_localllm._engines.transformers.attention import without_cudnn
from tests.support.models import EMBEDDER, checkpoint
from tests.support.tiny import tiny_checkpoint


def load(**options):
    # The revision of a local folder only keeps other tests' weights from being shared.
    options = {"revision": "own", "max_tokens": 3, **options}
    return HuggingFacePipeline(model=tiny_checkpoint("llama"), **options)


def test_passes_exclude_cudnn_attention_and_leave_the_programs_setting(monkeypatch):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def recording(*arguments, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recording)
    with load() as llm:
        llm.batch(["Hi", "Hello there"])
    of_language_model = len(seen)
    with HuggingFaceEmbeddings(model=checkpoint(EMBEDDER)) as embeddings:
        embeddings.embed_query("Hi")
    assert 0 < of_language_model < len(seen) and not any(seen)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_pass_that_ends_leaves_cudnn_off_for_one_that_goes_on():
    without_cudnn.__enter__()
    with without_cudnn:
        (other := threading.Thread(target=without_cudnn.__exit__)).start(), other.join()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("device", ["cuda", "cuda:1", 1, "mps"])
def test_model_too_large_for_its_device_is_refused_before_it_loads(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (2_000_000, 10**10))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda gpu: 0)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 3_000_000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1_000_000)
    monkeypatch.setattr(hardware, "free_memory", lambda: 10**6 if device == "mps" else 10**11)
    with pytest.raises(ModelInvalidRequestError, match=f"are free on {device}.*ChatLlamaCpp"):
        load(device_map=device, dtype="float16")


def test_apples_plain_error_is_told_as_lack_of_memory(monkeypatch):
    def failing(*_, **__):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", failing)
    with pytest.raises(ModelInvalidRequestError, match=r"does not fit.*quantised"):
        load()


def test_model_that_spills_from_its_device_says_so(monkeypatch, tmp_path):
    spilled = {"model": "cpu", "lm_head": "disk"}
    monkeypatch.setattr(placement, "choose_device_map", lambda: spilled)
    with pytest.warns(UserWarning, match="does not fit.*disk"):
        llm = load(model_kwargs={"offload_folder": str(tmp_path)})
    with llm:
        plan = llm._session.lease().info.memory
        assert plan.devices == ("CPU", "disk") and "CPU and disk" in plan.details
