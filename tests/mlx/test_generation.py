"""Replies on MLX: against mlx-lm's own, and through the prefix cache, drafts and LoRAs."""

import json
import re
import shutil

import pytest
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from langchain_localllm import ChatMLX, MLXPipeline
from langchain_localllm._cli.check.command import check_model
from langchain_localllm._engines.mlx import caches, loading
from langchain_localllm._engines.mlx.library import mlx_lm, mx
from langchain_localllm._engines.mlx.runner import MlxRunner
from langchain_localllm._runtime.scheduling.lookup_drafter import LookupDrafter
from tests.integration.test_doc_examples import BLOCK
from tests.support.engines import assert_same_but_for_a_tie, info
from tests.support.loras import write_peft
from tests.support.mlx import mlx_checkpoint, tiny_options
from tests.support.models import SMALL, checkpoint
from tests.support.pictures import about, noise
from tests.support.processes import ROOT
from tests.support.tiny import tiny_checkpoint

OPTIONS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 2}
SENTENCE = "The old lighthouse keeper rowed across the bay to fetch bread, oil and letters. "
EVERY_FAMILY = pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2", "qwen3_5"])


def tiny(family="llama", cls=MLXPipeline, **options):
    return cls(**{**tiny_options(family), **OPTIONS, **options})


def cached(result):
    return result["usage_metadata"]["input_token_details"]["cache_read"]


@pytest.mark.parametrize("bits", [None, 4], ids=["float32", "4 bits"])
def test_greedy_text_is_that_of_mlx_lm(bits):
    folder = mlx_checkpoint(SMALL, bits) if bits else checkpoint(SMALL)
    prompts = ["The three primary colours are", "def mean(values):\n"]
    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    expected = [mlx_lm.generate(model, tokenizer, prompt, max_tokens=12) for prompt in prompts]
    del model
    with MLXPipeline(model=folder, dtype="float32", temperature=0, max_tokens=12) as llm:
        # mlx-lm drops the space that a reply begins with.
        assert [text.removeprefix(" ") for text in llm.batch(prompts)] == expected
        assert llm.invoke(prompts[0]).removeprefix(" ") == expected[0]
        assert (llm._session.lease().info.memory.host_bytes < 100e6) == bool(bits)


@EVERY_FAMILY
def test_batched_warm_and_restarted_replies_match_cold_ones(family, tmp_path, steps):
    system = ("system", SENTENCE * 5)
    chats = [[system, question * 9] for question in ("Who? ", "Where to? ", "Why? ")]

    def run(chat, inputs):
        return [
            {**r.response_metadata, "usage_metadata": r.usage_metadata} for r in chat.batch(inputs)
        ]

    with tiny(family, ChatMLX, prefix_cache_bytes=0) as chat:
        cold = [run(chat, [one])[0] for one in chats]
        with tiny(family, ChatMLX, prefix_cache_dir=tmp_path) as first:
            batched = run(first, chats[:2])
        with tiny(family, ChatMLX, prefix_cache_dir=tmp_path) as second:
            [restarted] = run(second, chats[2:])
    assert max(map(len, steps)) == 2
    assert max(map(cached, cold)) == 0 and min(max(map(cached, batched)), cached(restarted)) > 80
    for pair in zip(cold, [*batched, restarted], strict=True):
        assert_same_but_for_a_tie(*pair)


def test_disk_cache_follows_the_content_of_the_weights_and_their_type(tmp_path):
    def cached_tokens(**options):
        with tiny(prefix_cache_dir=tmp_path / "cache", **options) as llm:
            return cached(info(llm, SENTENCE * 5))

    moved = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "moved")
    assert cached_tokens() == 0 and cached_tokens(model=moved) > 64
    assert cached_tokens(dtype="bfloat16") == cached_tokens(model_kwargs={"rope_theta": 9}) == 0


def test_self_test_finds_the_logits_right(capsys):
    check_model(str(tiny_checkpoint("gemma3")), {"backend": "mlx"})
    passed = re.findall(r"^ok +(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert {"batched", "warm", "restored", "drafted"} <= set(passed)


@EVERY_FAMILY
def test_wrong_drafts_change_nothing_and_are_made_only_where_they_can_be_undone(
    family, steps, monkeypatch
):
    refusals, truncate = [], caches.truncate

    def watched(cache, count):
        refusals.append(count)
        truncate(cache, count)
        refusals.pop()

    monkeypatch.setattr(caches, "truncate", watched)
    monkeypatch.setattr(LookupDrafter, "propose", lambda _, tokens, limit: [500] * limit)
    with tiny(family) as llm:
        plain = info(llm, SENTENCE, speculate=False)
        steps.clear()
        assert_same_but_for_a_tie(plain, info(llm, SENTENCE))
        info(llm, SENTENCE[:40] + "and sank.")
    entries = [entry for step in steps for entry in step]
    assert any(entry.rows > 1 for entry in entries) == (family in ("llama", "gemma3"))
    assert not refusals and sum(entry.position == 0 for entry in entries) <= 2


def test_draft_model_saves_passes(steps):
    real, prompt = mlx_checkpoint(SMALL), "One, two, three, four,"
    with MLXPipeline(model=real, draft_model=real, **OPTIONS) as llm:
        plain = info(llm, prompt, speculate=False)
        steps.clear()
        assert_same_but_for_a_tie(plain, info(llm, prompt))
    assert len(steps) < OPTIONS["max_tokens"] - 2


@pytest.mark.parametrize(
    ("main", "draft", "error"),
    [("qwen3_5", "llama", "cannot take back"), ("llama", "gemma3", "sliding-window")],
)
def test_draft_model_that_cannot_work_is_refused(main, draft, error):
    with pytest.raises((ValueError, ModelInvalidRequestError), match=error):
        tiny(main, draft_model=tiny_checkpoint(draft))


def test_full_memory_preempts_and_every_reply_is_still_right(monkeypatch):
    prompts, releases, release = [f"{n}: {SENTENCE}" for n in range(4)], [], MlxRunner.release
    with tiny() as llm:
        expected = [info(llm, prompt) for prompt in prompts]
        # A token takes 512 bytes, so this holds two of the prompts, but not with their replies.
        monkeypatch.setattr(loading, "free_memory", lambda: 512 * 44 * 3 // 2)
        monkeypatch.setattr(MlxRunner, "release", lambda *a: releases.append(a[1]) or release(*a))
        with tiny(prefix_cache_bytes=0) as tight:
            assert tight._session.lease().info.context_length == 44
            found = tight.generate(prompts).generations
    assert len(releases) > len(prompts)
    for own, [generation] in zip(expected, found, strict=True):
        assert_same_but_for_a_tie(own, generation.generation_info)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_adapter_from_mlx_lm_acts_as_it_does_there_and_on_nobody_else(kind, tmp_path):
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    folder, parameters = tiny_checkpoint("llama"), {"rank": 4, "scale": 2.0, "dropout": 0.5}
    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    model.freeze()
    linear_to_lora_layers(model, 2, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = tree_flatten(model.trainable_parameters())
    tensors = {name: value + 0.1 * mx.random.normal(value.shape) for name, value in trained}
    model.load_weights(list(tensors.items()), strict=False).eval()
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), tensors)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": parameters}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    expected = mlx_lm.generate(model, tokenizer, SENTENCE, max_tokens=8)
    with tiny() as llm, tiny(lora=tmp_path) as adapted:
        assert adapted.invoke(SENTENCE).strip() == expected.strip()
        plain = llm.invoke(SENTENCE)
    with tiny() as llm:
        assert llm.invoke(SENTENCE) == plain and plain.strip() != expected.strip()


def test_what_mlx_cannot_take_is_refused_by_name(tmp_path):
    with tiny(cls=ChatMLX) as chat:
        with pytest.raises(ModelInvalidRequestError, match=r"'image'.*MLX takes no images"):
            chat.invoke([about("What?", noise(0, (28, 28)))])
        with pytest.raises(ModelNotFoundError, match="PEFT's is another format"):
            chat.invoke("Hi", lora=write_peft(tmp_path))
    with tiny(tokenizer_config={"extra_special_tokens": ["<new>"]}) as llm:
        good, bad = llm.batch(["Hi", "Hi <new>"], return_exceptions=True)
    assert isinstance(good, str) and "token 49152" in str(bad)


def test_examples_in_the_manual(capsys):
    blocks, names = BLOCK.findall((ROOT / "docs" / "mlx.md").read_text("utf-8")), {}
    for code in blocks:
        exec(re.sub(r'"mlx-community/.*?"', repr(str(mlx_checkpoint(SMALL))), code), names)
        assert capsys.readouterr().out.strip()
    names["chat"].close()


def test_benchmark_runs(capsys):
    from benchmarks.mlx import main

    main([str(tiny_checkpoint("llama")), "--tokens=2", "--sentences=1", "--rounds=1"])
    assert len(re.findall(r"\| \d+\.\d\d to ", capsys.readouterr().out)) == 4
