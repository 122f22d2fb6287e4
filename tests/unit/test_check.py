"""`localllm check` passes a sound model, and each check fails on one that is broken in its way."""

import getpass
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from langchain_localllm._cli.check import command, memory
from langchain_localllm._cli.check.bug_report import bug_report
from langchain_localllm._cli.check.logits import LogitChecks
from langchain_localllm._cli.check.passages import tokenize_passages
from langchain_localllm._cli.commands import main
from langchain_localllm._runtime.loaded import MemoryPlan
from langchain_localllm._runtime.scheduling.runner import SavedCache
from tests.support.scripted import (
    CONFIG,
    ByteVocabulary,
    GreedySampler,
    Script,
    ScriptedChat,
    markers_in,
)
from tests.support.templates import made_up

TEMPLATE = made_up("<call>{{ c | tojson }}</call>")
CHECKS = ["answer", "batched", "warm", "restored", "drafted", "tool call", "schema"]
CHECKS += ["speed", "memory"]
GB = 10**9


class Sound(Script):
    """Its logits depend on all that a slot holds, and it knows the answers."""

    answers = {  # noqa: RUF012
        "France": "Paris.",
        "my name": "Amara.",
        "Monday": "Tuesday.",
        "Oslo": '<call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</call>',
        "34 years": '{"name": "Amara", "age": 34}',
    }

    def __init__(self, **config):
        super().__init__([""], ByteVocabulary(markers_in(TEMPLATE)))
        self.config = replace(self.config, **config)

    def prepare(self, request):
        prompt = self.vocabulary.decode(request.prompt.tokens)
        self.replies[0] = next((a for q, a in self.answers.items() if q in prompt), "Hm.")
        return super().prepare(request)

    def logits(self, tokens):
        random = np.random.default_rng(abs(hash(tuple(tokens))))
        return random.normal(0, 2, self.vocabulary_size).astype(np.float32)

    def save(self, slot):
        return SavedCache(None, np.array(self.slots[slot], np.int32).tobytes())

    def restore(self, slot, saved):
        self.slots[slot], self.loras[slot] = np.frombuffer(saved.data, np.int32).tolist(), None


class Babbles(Sound):
    answers = Sound.answers | {"France": "qzx", "Monday": "qzx"}


class MixesUpRows(Sound):
    def forward(self, batch):
        rows = super().forward(batch)
        return rows[::-1] if all(entry.rows == 1 for entry in batch) else rows


class NanInBatches(Sound):
    def forward(self, batch):
        rows = super().forward(batch)
        return [[row * np.nan for row in own] for own in rows] if len(batch) > 2 else rows


class ForksWrongly(Sound):
    def fork(self, source, target, length):
        super().fork(source, target, length)
        self.slots[target][0] = 0


class RewindsWrongly(Sound):
    """It drops the oldest tokens, and not the newest."""

    def rewind(self, slot, length):
        del self.slots[slot][:-length]


class RestoresWrongly(Sound):
    def restore(self, slot, saved):
        super().restore(slot, saved)
        self.slots[slot].reverse()


class SeesAhead(Sound):
    """In a draft, each token attends to those after it."""

    def forward(self, batch):
        return [[own[-1].copy() for _ in own] if own else [] for own in self._all_rows(batch)]

    def _all_rows(self, batch):
        return super().forward([replace(entry, unread=frozenset()) for entry in batch])


class CallsWrongly(Sound):
    answers = Sound.answers | {"Oslo": Sound.answers["Oslo"].replace("Oslo", "city")}


class NeverEndsACall(Sound):
    answers = Sound.answers | {"Oslo": Sound.answers["Oslo"].replace("Oslo", "Oslo" * 99)}


class FillsInWrongly(Sound):
    answers = Sound.answers | {"34 years": '{"name": "Amara", "age": 3}'}


class NeverEndsJson(Sound):
    answers = Sound.answers | {"34 years": '{"name": "' + "Amara" * 99}


class FailsOnLongPrompts(Sound):
    def forward(self, batch):
        if any(
            self.vocabulary.decode(entry.request.prompt.tokens[1:6]) == "Notes" for entry in batch
        ):
            raise MemoryError("/home/zoe is full")
        return super().forward(batch)


@pytest.fixture
def check(monkeypatch):
    def run(script, *options):
        def load(model, **given):
            return ScriptedChat(model=model, script=script, **{"chat_template": TEMPLATE, **given})

        monkeypatch.setattr(command, "load_chat_model", load)
        monkeypatch.setattr(command, "_import_engine", lambda *_: None)
        return CliRunner().invoke(main, ["check", "scripted", *options], catch_exceptions=False)

    return run


def with_status(status, result):
    return re.findall(rf"^{status} +({'|'.join(CHECKS)}|load) ", result.output, re.MULTILINE)


def test_a_sound_model_passes_every_check(check):
    result = check(Sound())
    assert (result.exit_code, with_status("ok", result)) == (0, CHECKS)
    assert "reply tokens a second" in result.output and re.search("Device +CPU", result.output)


@pytest.mark.parametrize(
    ("broken", "failures", "advice"),
    [
        (Babbles, ["answer"], "chat_template="),
        (MixesUpRows, ["batched"], "max_batch_size=1"),
        (NanInBatches, ["batched"], "max_batch_size=1"),
        (ForksWrongly, ["warm"], "prefix_cache_bytes=0"),
        (RewindsWrongly, ["warm", "drafted"], "speculate=false"),
        (RestoresWrongly, ["restored"], "prefix_cache_dir"),
        (SeesAhead, ["drafted"], "speculate=false"),
        (CallsWrongly, ["tool call"], "tool_format="),
        (NeverEndsACall, ["tool call"], "tool_format="),
        (FillsInWrongly, ["schema"], "chat_template="),
        (NeverEndsJson, ["schema"], "chat_template="),
        (FailsOnLongPrompts, ["speed"], "n_ctx="),
    ],
)
def test_a_fault_fails_its_own_check_and_no_other(check, broken, failures, advice):
    result = check(broken(), "max_tokens=9")
    assert (result.exit_code, with_status("FAILED", result)) == (1, failures)
    assert advice in result.output and "n_gpu_layers" not in result.output


def test_a_template_that_loses_tool_results_fails(check):
    losing = TEMPLATE.replace("{{ m.content }}", "{{ m.content | replace('foggy', '') }}")
    assert with_status("FAILED", check(Sound(), f"chat_template={losing}")) == ["tool call"]


def test_what_is_turned_off_is_skipped(check):
    class Broken(MixesUpRows, RewindsWrongly, RestoresWrongly): ...

    result = check(Broken(max_running=1, prefix_cache_bytes=0), "speculate=false")
    assert (result.exit_code, with_status("skipped", result)) == (0, CHECKS[1:5])


@pytest.mark.parametrize(
    ("config", "can_rewind"),
    [
        ({"prefill_tokens": 1, "mixed_prefill_tokens": 1}, True),
        ({"prefill_tokens": 7, "mixed_prefill_tokens": 5, "max_running": 2}, True),
        ({"slots": 1, "max_running": 1}, True),
        ({"slots": 1, "max_running": 1}, False),
        ({"needs_snapshots": True}, False),
        ({"max_rollback": 1}, True),
    ],
)
def test_the_runners_limits_are_kept(config, can_rewind):
    runner = Sound(**config)
    runner.can_rewind = can_rewind
    checks = LogitChecks(runner, tokenize_passages(runner.vocabulary))
    results = checks.batched(), checks.warm(), checks.restored(), checks.drafted()
    assert [result.status for result in results[1:]] == ["ok"] * 3
    assert results[0].status != "FAILED" and not runner.slots
    limits = replace(CONFIG, **config)
    for batch in runner.steps:
        prompts = [entry for entry in batch if entry.position < len(entry.request.prompt)]
        assert len(batch) <= limits.max_running
        assert sum(len(entry.tokens) for entry in prompts) <= limits.prefill_tokens
        assert all(entry.rows - 1 <= (limits.max_rollback or 32) for entry in batch)


@pytest.mark.parametrize(("broken", "failures"), [(Sound, []), (MixesUpRows, ["batched"])])
def test_an_engine_without_a_runner_is_checked_by_its_logprobs(
    check, monkeypatch, broken, failures
):
    class Unscripted(broken):
        def prepare(self, request):
            is_compared = request.sampling.logprobs == 20
            return GreedySampler(request) if is_compared else super().prepare(request)

    monkeypatch.setattr(command, "_logit_checks", lambda *_: None)
    result = check(Unscripted())
    assert with_status("FAILED", result) == failures and "warm" in with_status("ok", result)
    assert with_status("skipped", result) == ["restored", "drafted", "memory"]


def test_a_model_that_takes_more_than_its_plan_fails(check, monkeypatch):
    class Leaks(Sound):
        def prepare(self, request):
            self.leaked = getattr(self, "leaked", None) or b"x" * (300 << 20)
            return super().prepare(request)

    monkeypatch.setattr(memory, "_OVERHEAD", 150 << 20)
    result = check(Leaks())
    assert with_status("FAILED", result) == ["memory"] and "n_ctx=" in result.output


@pytest.mark.parametrize(("mebibytes", "status"), [(9000, "ok"), (12000, "FAILED")])
def test_gpu_memory_is_read_from_the_driver(monkeypatch, mebibytes, status):
    listings = iter(f"0, Card A, 300\n1, Card B, {used}\n" for used in (700, 700 + mebibytes))
    monkeypatch.setattr(memory.shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: next(listings))
    before, plan = memory.measure_usage(), MemoryPlan(GB, 9 * GB, "33 layers")
    taken = memory.measure_usage().since(before)
    assert memory.check_memory(plan, taken).status == status
    assert re.fullmatch(r"GPU 1, Card B \(.*\) \(33 layers\)", memory.describe_device(plan, taken))


def test_a_failed_load_still_ends_with_a_report(tmp_path):
    result = CliRunner().invoke(main, ["check", str(tmp_path / "gone.gguf")])
    shown, block, _ = result.output.split("```")
    assert (result.exit_code, with_status("FAILED", result)) == (1, ["load"])
    assert tmp_path.name in shown and tmp_path.name not in block and "gone.gguf" in block


def test_the_report_quotes_no_prompt_reply_error_or_token(check):
    class Broken(Babbles, FailsOnLongPrompts): ...

    options = ["token=hf_secret", 'stop=["my secret"]', "n_ctx=4000"]
    shown, block, _ = check(Broken(), *options).output.split("```")
    assert all(text in shown and text not in block for text in ("France", "qzx", "zoe"))
    assert "secret" not in shown + block and "n_ctx=4000" in block and "FAILED" in block


@pytest.mark.parametrize(
    "model", ["/home/Zoë/m/zoë_tuned.gguf", r"C:\Users\Zoë\Zoë-tuned.gguf", "zoe42/tuned:Q4_K_M"]
)
def test_the_report_names_no_user(monkeypatch, model):
    monkeypatch.setattr(getpass, "getuser", lambda: "Zoë")
    options = {"dtype": "float16", "token": 12345, "lora": "/zoe/lora", "backend": "/home/zoe"}
    block = bug_report(model, options, [("Library", Path.home() / "lib")])
    assert "tuned" in block and "dtype=float16" in block and "~/lib" in block
    assert not re.search("zo[eë]|12345", block, re.IGNORECASE)
