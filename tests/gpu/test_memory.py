"""Running out of the device's memory harms only that call, and `close()` gives the memory back."""

import gc

import pytest
import torch
from langchain_core.exceptions import ModelError, ModelInvalidRequestError

from langchain_localllm import HuggingFacePipeline
from langchain_localllm._engines import hardware

PROMPTS = ["A ferry left the harbour" * count for count in range(1, 5)]
OPTIONS = {"dtype": "bfloat16", "temperature": 0, "max_tokens": 8, "ignore_eos": True}


def allocated(device):
    """Return the bytes of this process's tensors on a device."""
    if device == "cpu":  # Its allocator keeps no count.
        tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
        storages = (one.untyped_storage() for one in tensors if one.device.type == "cpu")
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if device == "mps":
        return torch.mps.current_allocated_memory()
    return getattr(torch, device).memory_allocated()


@pytest.fixture
def folder(saved):
    """A checkpoint that has run once, so that the device's libraries have their workspaces."""
    folder, _ = saved("attention")
    with HuggingFacePipeline(model=folder, **OPTIONS) as llm:
        llm.generate(PROMPTS)
    gc.collect()
    return folder


def test_close_returns_the_memory(folder, device):
    before, weights = allocated(device), (folder / "model.safetensors").stat().st_size
    llm = HuggingFacePipeline(model=folder, **OPTIONS)
    llm.generate(PROMPTS)
    unfinished = llm.stream(PROMPTS[0], max_tokens=1000)
    next(unfinished)
    assert allocated(device) - before > weights
    reserved = torch.cuda.memory_reserved()
    llm.close()
    assert allocated(device) <= before
    if device == "cuda":  # Other programs can use it only once torch's cache has let go too.
        assert torch.cuda.memory_reserved() < reserved


def test_a_pass_that_runs_out_of_memory(folder, device):
    def allocate_a_petabyte(module, inputs):
        if type(module).__name__ == "LlamaMLP":  # By now the first layer has extended its cache.
            torch.empty(1 << 50, dtype=torch.uint8, device=device)

    before = allocated(device)
    with HuggingFacePipeline(model=folder, prefix_cache_bytes=0, **OPTIONS) as llm:
        expected = llm.invoke(PROMPTS[0])
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(allocate_a_petabyte),
            pytest.raises(ModelError, match=r"(?i)memory|buffer size"),
        ):
            llm.generate(PROMPTS)
        assert llm.invoke(PROMPTS[0]) == expected
    gc.collect()  # The error's traceback held the pass's tensors.
    assert allocated(device) <= before


def test_a_model_that_does_not_fit(folder, device, monkeypatch, request):
    if device == "cuda":
        torch.cuda.empty_cache()
        # torch would serve so small a model from blocks that it already holds, so fill those.
        torch.cuda.set_per_process_memory_fraction(0.0)
        request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
        filler = []
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                filler.append(torch.empty(1 << 16, dtype=torch.uint8, device=device))
    elif device == "cpu":
        monkeypatch.setattr(hardware, "free_memory", lambda: 1 << 16)
    else:
        pytest.skip("Only CUDA's allocator is capped here.")
    with pytest.raises(ModelInvalidRequestError, match="quantised"):
        HuggingFacePipeline(model=folder, device_map=device, **OPTIONS)
