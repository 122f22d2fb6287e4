"""What is particular to vLLM and Aphrodite, on whichever of them is installed."""

import gc
import importlib
import math
import random
import subprocess
import sys
import textwrap
import weakref
from types import SimpleNamespace

import pytest
from langchain_core.exceptions import ModelError, ModelInvalidRequestError
from pydantic import ValidationError

from tests.conformance.test_equivalence import PROMPTS
from tests.conformance.test_sampling import LOOP, STORY
from tests.support.models import SMALL, checkpoint
from tests.support.processes import assert_runs


@pytest.fixture
def spy(engine, monkeypatch):
    """The arguments of the next `LLM`, and that object. No model is open before or after."""
    package, seen = importlib.import_module(engine.name), SimpleNamespace()
    engine.release()
    create = package.LLM.__init__

    def recording(self, **arguments):
        seen.arguments = arguments
        create(self, **arguments)
        seen.llm = self

    monkeypatch.setattr(package.LLM, "__init__", recording)
    return seen


def test_load_options_reach_the_engine_and_close_frees_it(engine, spy, tmp_path):
    named = {
        "tensor_parallel_size": 1, "pipeline_parallel_size": 1, "trust_remote_code": False,
        "distributed_executor_backend": "uni", "dtype": "float32", "download_dir": str(tmp_path),
        "max_model_len": 512, "gpu_memory_utilization": 0.25,
    }  # fmt: skip
    rest = {f"{engine.name}_kwargs": engine.engine_kwargs()}
    state = random.getstate()
    with engine.llm_class(
        model=engine.model(), **named, **rest, max_batch_size=3, temperature=0, max_tokens=16
    ) as llm:
        assert spy.arguments.items() >= {**named, **engine.engine_kwargs()}.items()
        assert random.getstate() == state
        info = llm._session.lease().info
        assert (info.context_length, info.max_running) == (512, 3)

        greedy = importlib.import_module(engine.name).SamplingParams(temperature=0, max_tokens=16)
        own = [output.outputs[0].text for output in spy.llm.generate(PROMPTS[:3], greedy)]
        assert llm.batch(PROMPTS[:3]) == own

        with pytest.raises(ModelInvalidRequestError, match=r"one model.*close\(\)"):
            engine.llm_class(**engine.load_options())
        [weights] = spy.llm.apply_model(lambda model: [weakref.ref(p) for p in model.parameters()])
        del spy.llm
    gc.collect()
    assert len(weights) > 100 and not any(weight() is not None for weight in weights)
    with engine.llm(max_tokens=2) as second:
        assert second.invoke(LOOP) == " Sam,"


def test_failed_load_names_the_cause(engine, spy):
    with pytest.raises(ModelInvalidRequestError, match="Unknown quantization method: q9"):
        engine.llm_class(**engine.load_options(), quantization="q9")
    assert spy.arguments["quantization"] == "q9"


@pytest.mark.short
def test_wrong_load_options(engine):
    def refused(match, **options):
        with pytest.raises(ValidationError, match=match):
            engine.llm_class(model=engine.model(), **options)

    kwargs = f"{engine.name}_kwargs"
    refused("Did you mean 'enforce_eager'", **{kwargs: {"enforce_eagre": True}})
    refused("both 64 and 32", max_model_len=64, **{kwargs: {"max_model_len": 32}})
    refused("n_ctx=64 is above", n_ctx=64, max_model_len=32)
    refused("gpu_memory_utilization", prefix_cache_bytes=1 << 30)
    refused("has no `last_n_tokens`.*llama.cpp", last_n_tokens=64)


@pytest.mark.short
def test_what_the_engine_refuses_costs_no_other_caller(llm):
    stream = llm.stream(LOOP, max_tokens=6)
    for options in ({"temperature": 3}, {"logit_bias": dict.fromkeys(range(2000), 1)}):
        with pytest.raises(ModelInvalidRequestError, match=next(iter(options))):
            llm.invoke(LOOP, **options)
    assert "".join(stream) == " Sam, Tom, Sam,"


@pytest.mark.short
def test_repetition_penalty_is_the_one_of_transformers(llm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(SMALL))
    model = AutoModelForCausalLM.from_pretrained(checkpoint(SMALL), dtype="float32")
    inputs = tokenizer(STORY, return_tensors="pt")

    def own(penalty):
        ids = model.generate(
            **inputs, max_new_tokens=24, do_sample=False, repetition_penalty=penalty
        )
        return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])

    assert own(1.05**2) != own(1.05) == llm.invoke(STORY, repetition_penalty=1.05, max_tokens=24)


@pytest.mark.slow
def test_engine_in_processes_of_its_own_leaves_none_behind(engine, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        textwrap.dedent(f"""
        import os, sys
        os.environ["{engine.name.upper()}_ENABLE_V1_MULTIPROCESSING"] = "1"
        sys.path.insert(0, os.getcwd())
        import psutil
        from langchain_localllm import {engine.llm_class.__name__} as LLM

        def engines():
            children = psutil.Process().children(recursive=True)
            return [child for child in children if "resource_tracker" not in str(child.cmdline())]

        if __name__ == "__main__":
            with LLM(**{engine.load_options()!r}, temperature=0, max_tokens=6) as llm:
                assert llm.invoke({LOOP!r}, stop=[", Tom"]) == " Sam"
                assert llm.invoke({LOOP!r}, choices=["yes"]) == "yes" and engines()
            assert not engines(), engines()
        """)
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]


def test_nan_logits_fail_their_request_and_a_dead_engine_is_replaced(engine, spy):
    with engine.llm_class(**engine.load_options(), temperature=0, max_tokens=6) as llm:

        def break_logits(model):
            return model.logits_processor.register_forward_hook(lambda _m, _i, out: out * math.nan)

        [hook] = spy.llm.apply_model(break_logits)
        with pytest.raises(ModelError, match=r"NaN.*dtype"):
            llm.invoke("Hi")
        hook.remove()
        assert llm.invoke(LOOP) == " Sam, Tom, Sam,"

        spy.llm.apply_model(lambda model: model.model.norm.register_forward_hook(lambda *_: 1 / 0))
        del spy.llm
        with pytest.raises(ModelError, match="stopped working"):
            llm.generate(["Hi", "Ho"])
        assert llm.invoke(LOOP) == " Sam, Tom, Sam,"


@pytest.mark.short
def test_usage_statistics_are_off_unless_the_user_says(engine):
    name = f"{engine.name.upper()}_NO_USAGE_STATS"
    assert_runs(f"""
        import os
        from langchain_localllm._engines.vllm import loading
        loading.import_module = lambda package: None
        del os.environ[{name!r}]
        loading._import({engine.name!r})
        assert os.environ[{name!r}] == "1"
    """)


def test_gpu_is_not_taken_whole_and_parallel_workers_get_advice(engine, monkeypatch):
    engine.release()
    package, seen = importlib.import_module(engine.name), {}

    def failing(self, **arguments):
        seen.update(arguments)
        raise RuntimeError("A worker has died.")

    monkeypatch.setattr(package.LLM, "__init__", failing)
    monkeypatch.setattr(f"{engine.name}.platforms.current_platform.is_cpu", lambda: False)
    with pytest.raises(ModelInvalidRequestError, match=r"died.*__main__"):
        engine.llm_class(model=engine.model(), tensor_parallel_size=2)
    assert seen["gpu_memory_utilization"] == 0.9
