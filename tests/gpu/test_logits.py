"""In half precision on the device, logits match transformers' own in float32 on the CPU."""

import json
import re

import jsonschema
import pytest
import torch
from click.testing import CliRunner

from langchain_localllm import ChatHuggingFace, HuggingFacePipeline
from langchain_localllm._cli.check.logits import MAX_DIVERGENCE, divergence
from langchain_localllm._cli.check.passages import PASSAGES
from langchain_localllm._cli.commands import main
from langchain_localllm._engines.transformers import placement
from langchain_localllm._engines.transformers.runner import TransformersRunner
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.gpu.models import FAMILIES

PROMPTS = [PASSAGES[index % 3][index : index + 20 + 17 * index] for index in range(8)]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
each_family = pytest.mark.parametrize("family", FAMILIES)


class Recorder:
    """A logits processor that keeps what it sees."""

    def __init__(self):
        self.logits, self.devices = {}, set()

    def __call__(self, ids, scores):
        self.logits[tuple(ids[0].tolist())] = scores[0].to("cpu", torch.float64)
        self.devices.add(scores.device.type)
        return scores

    def assert_matches(self, reference, replies):
        """Compare each reply by itself, so that one wrong row of a batch is not averaged away."""
        steps = GREEDY["max_tokens"]
        whole = [
            ids for ids in self.logits if all(ids[:-n] in self.logits for n in range(1, steps))
        ]
        assert len(whole) == replies
        for ids in whole:
            with torch.no_grad():
                expected = reference(torch.tensor([ids])).logits[0, -steps:].double()
            seen = torch.stack([self.logits[ids[: len(ids) - n]] for n in reversed(range(steps))])
            logprobs = (logits.log_softmax(-1).numpy() for logits in (expected, seen))
            assert divergence(*logprobs) < MAX_DIVERGENCE


def cached_tokens(llm, prompt, **options):
    [[generation]] = llm.generate([prompt], **options).generations
    return generation.generation_info["usage_metadata"]["input_token_details"]["cache_read"]


@each_dtype
@each_family
def test_a_batch_of_unequal_prompts(saved, device, family, dtype, monkeypatch):
    (folder, reference), recorder = saved(family), Recorder()
    heights, run = [], TransformersRunner._run_stacked
    monkeypatch.setattr(
        TransformersRunner, "_run_stacked", lambda self, b: heights.append(len(b)) or run(self, b)
    )
    with HuggingFacePipeline(model=folder, dtype=dtype, **GREEDY) as llm:
        llm.generate(PROMPTS, logits_processor=recorder)
    recorder.assert_matches(reference, len(PROMPTS))
    assert recorder.devices == {device} and max(heights) >= 4


@each_dtype
@each_family
def test_the_prefix_cache_in_memory_and_on_disk(saved, family, dtype, tmp_path):
    (folder, reference), prompt = saved(family), PASSAGES[0][:300]
    options = {"model": folder, "dtype": dtype, "prefix_cache_dir": tmp_path, **GREEDY}
    warm, restored = Recorder(), Recorder()
    with HuggingFacePipeline(**options) as llm:
        assert cached_tokens(llm, prompt) == 0
        assert cached_tokens(llm, prompt + " Who?", logits_processor=warm) > 250
    with HuggingFacePipeline(**options) as llm:
        assert cached_tokens(llm, prompt + " Where?", logits_processor=restored) > 250
    warm.assert_matches(reference, 1)
    restored.assert_matches(reference, 1)


def test_requests_that_outgrow_the_memory_take_turns(saved, monkeypatch):
    (folder, reference), recorder = saved("attention"), Recorder()
    preemptions, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preemptions.append(1) or preempt(self))
    monkeypatch.setattr(placement, "free_memory", lambda _devices: 1 << 20)
    with HuggingFacePipeline(model=folder, dtype="bfloat16", **GREEDY) as llm:
        llm.generate(PROMPTS, logits_processor=recorder)
    recorder.assert_matches(reference, len(PROMPTS))
    assert preemptions


@each_dtype
@each_family
def test_grammars_hold_a_random_model(saved, family, dtype):
    # Only rules that a grammar holds exactly, since a number's bounds are checked afterwards.
    fields = {"ok": {"type": "boolean"}, "unit": {"enum": ["kg", "lb"]}, "n": {"enum": [1, 20]}}
    schema = {"title": "Reading", "type": "object", "properties": fields, "required": [*fields]}
    questions, options = PROMPTS[:3], {"temperature": 1, "seed": 0, "max_tokens": 200}
    with ChatHuggingFace(model=saved(family)[0], dtype=dtype, **options) as chat:
        for reply in chat.batch(questions, response_format=schema):
            jsonschema.validate(json.loads(reply.text), schema)
        for reply in chat.batch(questions, regex=r"[A-C]{2}-[0-9]{3}"):
            assert re.fullmatch(r"[A-C]{2}-[0-9]{3}", reply.text)


@each_family
def test_localllm_check_faults_only_the_weights(saved, device, family):
    result = CliRunner().invoke(main, ["check", str(saved(family)[0]), "dtype=bfloat16"])
    statuses = dict(re.findall(r"^(\w+) +(ok|FAILED|skipped): ", result.output, re.MULTILINE))
    expected = dict.fromkeys(("batched", "warm", "restored", "speed", "memory"), "ok")
    expected |= {"answer": "FAILED", "drafted": "skipped" if family == "hybrid" else "ok"}
    assert result.exit_code == 1 and statuses.items() >= expected.items(), result.output
    assert bool(re.search("^Device +CPU", result.output, re.MULTILINE)) == (device == "cpu")
