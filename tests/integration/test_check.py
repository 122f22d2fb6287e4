"""`localllm check` on real engines. Run with `-s` to see the divergences that the manual gives."""

import re
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp
from langchain_localllm._cli.check import drafts
from langchain_localllm._cli.check.logits import LogitChecks
from langchain_localllm._cli.check.passages import tokenize_passages
from langchain_localllm._cli.commands import main
from langchain_localllm._engines.transformers import caches
from langchain_localllm._engines.transformers.runner import TransformersRunner
from langchain_localllm._engines.transformers.weights import Weights
from langchain_localllm._langchain.base import session_of
from tests.support import pictures
from tests.support.ggml import gpt2_ggml
from tests.support.heads import alphabet_weights, model_with_head
from tests.support.models import NATIVE_TOOLS, SEEING, SMALL, checkpoint, gguf
from tests.support.tiny import tiny_checkpoint, tiny_gguf

slow = pytest.mark.slow
LOGITS = ("batched", "warm", "restored", "drafted")


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    print(result.output.partition("For a bug report")[0])
    statuses = re.findall(r"^([\w ]+?) +(ok|FAILED|skipped): ", result.output, re.MULTILINE)
    return result.exit_code, dict(statuses)


def compare_logits(chat, *names):
    model = session_of(chat).lease()

    def run(scheduler):
        checks = LogitChecks(scheduler.idle_runner(), tokenize_passages(model.info.vocabulary))
        return {name: getattr(checks, name)() for name in names}

    results = model.worker.call(run)
    print({name: result.summary for name, result in results.items()})
    return [result.status for result in results.values()]


def as_gguf(repo):
    return pictures.with_projector(pictures.one_tile()) if repo == SEEING else gguf(repo)


@slow
@pytest.mark.parametrize("model_of", [as_gguf, checkpoint])
@pytest.mark.parametrize("repo", [SMALL, NATIVE_TOOLS, SEEING])
def test_real_weights_pass(repo, model_of):
    exit_code, statuses = check(model_of(repo))
    assert exit_code == 0 and list(statuses.values()) == ["ok"] * 9


@pytest.mark.parametrize("model_of", [tiny_gguf, pytest.param(tiny_checkpoint, marks=slow)])
@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(n, marks=slow) for n in ("gemma3_text", "lfm2", "mamba"))]
)
def test_random_weights_fail_though_their_logits_agree(family, model_of):
    exit_code, statuses = check(model_of(family))
    assert (exit_code, statuses["answer"]) == (1, "FAILED")
    assert {statuses[name] for name in ("batched", "warm", "restored", "speed", "memory")} == {"ok"}
    assert statuses["drafted"] == "ok" or family in ("lfm2", "mamba")
    assert statuses["drafted"] != "FAILED"


@slow
def test_a_runner_with_one_slot():
    _, statuses = check(gpt2_ggml(layers=2), "model_type=gpt2", "chat_template=vicuna")
    assert [statuses[name] for name in LOGITS] == ["skipped", "ok", "skipped", "skipped"]


@slow
def test_coarse_rounding_is_no_failure():
    with ChatLlamaCpp(model=gguf(SMALL, "q4_0"), type_k="q8_0", type_v="q8_0") as chat:
        assert compare_logits(chat, *LOGITS) == ["ok"] * 4
    with ChatHuggingFace(model=checkpoint(SMALL), dtype="bfloat16") as chat:
        assert compare_logits(chat, *LOGITS) == ["ok"] * 4


def ignore_the_padding_mask(monkeypatch):
    def forward(self, ids, positions, mask, *rest, forward=Weights.forward):
        return forward(self, ids, positions, None if mask is None else torch.ones_like(mask), *rest)

    monkeypatch.setattr(Weights, "forward", forward)


def fork_without_the_first_tokens(monkeypatch):
    def fork(self, source, target, length):
        self._tokens[target] = self._tokens[source][:length]
        self._alone[target] = cache = caches.copy_prefix(self._cache_of(source), length)
        for layer in cache.layers:
            layer.keys[:, :, :8] = layer.values[:, :, :8] = 0

    monkeypatch.setattr(TransformersRunner, "fork", torch.inference_mode()(fork))


def restore_keys_as_values(monkeypatch):
    def with_tensors(used, tensors, length, rebuild=caches.with_tensors):
        return rebuild(used, {n: tensors[n.replace("values", "keys")] for n in tensors}, length)

    monkeypatch.setattr(caches, "with_tensors", with_tensors)


def verify_drafts_backwards(monkeypatch):
    def run_draft(self, entry, run=TransformersRunner._run_draft):
        return run(self, replace(entry, tokens=entry.tokens[::-1]))

    monkeypatch.setattr(TransformersRunner, "_run_draft", run_draft)


@pytest.fixture(scope="module")
def small():
    with ChatHuggingFace(model=checkpoint(SMALL)) as chat:
        yield chat


@slow
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("batched", ignore_the_padding_mask),
        ("warm", fork_without_the_first_tokens),
        ("restored", restore_keys_as_values),
        ("drafted", verify_drafts_backwards),
    ],
)
def test_a_fault_in_a_real_runner_is_found(small, monkeypatch, name, fault):
    fault(monkeypatch)
    assert compare_logits(small, name) == ["FAILED"]


@pytest.mark.parametrize(
    ("cost_of_draft", "advice"), [(0, "keep `draft_model`"), (3, "leave `draft_model` unset")]
)
def test_check_says_whether_drafts_pay(cost_of_draft, advice, tmp_path, steps, monkeypatch, capsys):
    class Clock:
        @staticmethod
        def perf_counter():
            return sum(1 + cost_of_draft * max(0, step[0].rows - 1) for step in steps if step)

    monkeypatch.setattr(drafts, "time", Clock)
    path = model_with_head(tmp_path, "qwen35", alphabet_weights)
    template = "chat_template={% for m in messages %}{{ m.content }}{% endfor %}a"
    _, statuses = check(path, "draft_model=mtp", "n_threads=1", template)
    assert statuses["drafter"] == statuses["drafted"] == "ok"
    assert re.search(f"with drafts and [\\d.]+ without: .*{advice}", capsys.readouterr().out)
