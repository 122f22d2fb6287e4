"""`draft_model="mtp"`: drafts from a model's own multi-token head, on llama.cpp."""

import re
import shutil
import string
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm import ChatLlamaCpp, LlamaCpp
from langchain_localllm._engines.llama_cpp import native, parameters
from langchain_localllm._engines.llama_cpp.context import Context
from langchain_localllm._engines.llama_cpp.head_context import HeadContext
from langchain_localllm._engines.llama_cpp.runner import LlamaRunner
from langchain_localllm._engines.llama_cpp.spec import LlamaCppOptions
from langchain_localllm._hub.head import _head_for
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Request, SamplingParams, StopConditions
from langchain_localllm._runtime.scheduling.runner import BatchEntry
from langchain_localllm._server.config import ModelConfig, read_config
from langchain_localllm._server.downloads import download_missing
from langchain_localllm._session.paths import absolute_paths
from tests.integration.test_downloads import hub  # noqa: F401
from tests.support import heads
from tests.support.engines import info
from tests.support.heads import alphabet_weights, model_with_head, write_gguf
from tests.support.pictures import about, noise, tiny_seeing, with_projector
from tests.support.resident import runner_of

EXACT = {"type_k": "f32", "type_v": "f32", "flash_attn": False, "n_threads": 1}
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, **EXACT}
FAMILIES = ["qwen35", "glm4moe", "gemma4"]
LAYOUTS = [*((name, True) for name in FAMILIES), ("qwen35", False), ("glm4moe", False)]


def text(seed, length):
    return "".join(np.random.default_rng(seed).choice(list(string.ascii_letters), length))


def cached(result):
    return result["usage_metadata"]["input_token_details"]["cache_read"]


@pytest.fixture
def proposals(monkeypatch):
    """The tokens that the head was asked to continue, its first logits, and its draft."""
    seen, logits, propose, predict = [], [], LlamaRunner.propose, HeadContext.predict

    def predicting(self, *arguments):
        result = predict(self, *arguments)
        logits.append(result[0].copy())
        return result

    def proposing(self, slot, tokens, limit):
        logits.clear()
        draft = propose(self, slot, tokens, limit)
        seen.extend((list(tokens), first, draft) for first in logits[:1])
        return draft

    monkeypatch.setattr(HeadContext, "predict", predicting)
    monkeypatch.setattr(LlamaRunner, "propose", proposing)
    return seen


@pytest.mark.parametrize(("family", "side_file"), LAYOUTS)
def test_head_that_is_right_saves_passes(family, side_file, tmp_path, steps, proposals):
    path = model_with_head(tmp_path, family, alphabet_weights, side_file=side_file)
    with LlamaCpp(model=path, draft_model="mtp", **GREEDY) as llm:
        assert llm.invoke("a") == string.ascii_lowercase[1:25]
        assert len(steps) <= 16
        steps.clear()
        replies = llm.generate(["zb", "yc"], max_tokens=20).generations
        assert [reply.text for [reply] in replies] == [
            string.ascii_lowercase[first : first + 20] for first in (2, 3)
        ]
        assert len(steps) <= 16
        assert any(sum(entry.rows > 1 for entry in step) == 2 for step in steps)
    for tokens, _, draft in proposals:
        assert draft and draft == [tokens[-1] + 1 + at for at in range(len(draft))]
    assert max(len(draft) for *_, draft in proposals) > 1
    steps.clear()
    with LlamaCpp(model=path, **GREEDY) as llm:
        assert llm.invoke("a") == string.ascii_lowercase[1:25] and len(steps) == 24


@pytest.mark.parametrize("family", FAMILIES)
def test_wrong_drafts_leave_the_text_unchanged(family, tmp_path, proposals):
    path, opening = model_with_head(tmp_path, family), text(0, 200)
    with (
        LlamaCpp(model=path, draft_model="mtp", **GREEDY) as llm,
        LlamaCpp(model=path, speculate=False, prefix_cache_bytes=0, **GREEDY) as plain,
    ):
        reply = llm.invoke(opening)
        assert reply == plain.invoke(opening)
        written = [heads.FIRST_BYTE + ord(letter) for letter in opening + reply]
        assert any(draft and draft[0] != written[len(tokens) - 1] for tokens, _, draft in proposals)
        for prompt in (opening[:190] + "or", opening + reply + "and"):
            warm = info(llm, prompt)
            assert warm["text"] == plain.invoke(prompt) and cached(warm) > 150
        for size in (2, 5):
            prompts = [opening[:90] + text(10 * size + n, 30 * n + 5) for n in range(size)]
            assert llm.batch(prompts) == plain.batch(prompts)


def cold_logits(path, family, sequences):
    """Yield the head's logits after each sequence, from fresh contexts and a single pass each."""
    fields = {"n_ctx": 512, "type_k": 0, "type_v": 0, "flash_attn_type": 0, "n_threads_batch": 1}
    fields |= {"n_threads": 1}
    own = model = native.Weights(path, {"load_mtp": True})
    if family == "gemma4":
        own = native.Weights(path.with_name(f"mtp-{path.name}"), {})
    # The hidden rows are worked back from the logits, and not read as the runner reads them.
    to_hidden = np.linalg.pinv(heads.random_weights(family)["output"]).T
    request = Request(Prompt(), SamplingParams(), StopConditions(max_tokens=1))
    for tokens in sequences:
        last = len(tokens) - 1
        with (
            closing(Context(model, fields)) as context,
            closing(HeadContext(own, fields, context)) as head,
        ):
            [logits] = context.decode([BatchEntry(0, 0, tokens[:last], last, request)])
            hidden = [None, *(np.array(logits) @ to_hidden)]
            if head.has_own_cache:
                head.read(0, 0, tokens[:last], hidden[:last])
            yield head.predict(0, last, tokens[last], hidden[last])[0].copy()


@pytest.mark.parametrize("family", FAMILIES)
def test_head_gives_the_logits_of_one_cold_pass(family, tmp_path, proposals):
    path, ends = model_with_head(tmp_path, family), []
    with LlamaCpp(model=path, draft_model="mtp", **GREEDY) as llm:
        reply = llm.invoke(text(0, 200), max_tokens=90)
        ends.append(len(proposals))
        forks = llm.generate([text(0, 200) + reply + text(1, 40)], n=2, temperature=9, seed=1)
        assert cached(forks.generations[0][0].generation_info) > 280
        ends.append(len(proposals))
        # Keys of their own, or they would fork at a token whose hidden row is gone.
        options = [{"prompt_cache_key": key} for key in "ab"]
        streams = [llm.stream(text(n, 70 * n), **own) for n, own in enumerate(options, 2)]
        list(zip(*streams, strict=False))
        ends.append(len(proposals))
    assert 0 < ends[0] < ends[1] < ends[2]
    expected = cold_logits(path, family, [tokens for tokens, *_ in proposals])
    for (_, logits, _), cold in zip(list(proposals), expected, strict=True):
        np.testing.assert_allclose(logits, cold, atol=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_caches_and_a_prefix_from_disk_leave_the_text_unchanged(family, tmp_path, proposals):
    path, prompts = model_with_head(tmp_path, family), [text(n, 300) for n in range(4)]
    with LlamaCpp(model=path, speculate=False, **GREEDY) as plain:
        expected = plain.batch(prompts)
    options = {"model": path, "draft_model": "mtp", "n_ctx": 400, **GREEDY}
    with LlamaCpp(**options, prefix_cache_bytes=0) as llm:
        assert llm.batch(prompts) == expected
    for _ in range(2):
        proposals.clear()
        with LlamaCpp(**options, prefix_cache_dir=tmp_path / "kv") as llm:
            result = info(llm, prompts[0])
    assert result["text"] == expected[0] and cached(result) > 250 and proposals


def test_head_whose_own_cache_is_full_goes_on(tmp_path, monkeypatch, proposals):
    def small(*arguments, usual=parameters.for_head, **options):
        return usual(*arguments, **options) | {"n_ctx": 256}

    monkeypatch.setattr(parameters, "for_head", small)
    path = model_with_head(tmp_path, "glm4moe", alphabet_weights)
    with LlamaCpp(model=path, draft_model="mtp", **GREEDY) as llm:
        for length in (250, 600):  # It fills in a draft, and in a prefill.
            proposals.clear()
            assert llm.invoke("Q" * length + "a") == string.ascii_lowercase[1:25]
            assert proposals[-1][2]


@pytest.mark.slow
def test_head_resumes_after_an_image(tmp_path, proposals):
    folder = shutil.copytree(with_projector(tiny_seeing("qwen3_5")).parent, tmp_path / "model")
    reader = GGUFReader(folder / "model.gguf")
    writer = GGUFWriter(folder / "mtp-model.gguf", "qwen35")
    changed = {"qwen35.block_count": 3, "qwen35.attention.recurrent_layers": [True, False, False]}
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, changed.get(name, field.contents()), *field.types[:2])
    writer.add_uint32("qwen35.nextn_predict_layers", 1)
    for tensor in reader.tensors:  # The head is a copy of the attention layer.
        if not tensor.name.startswith("blk.0."):
            writer.add_tensor(tensor.name.replace("blk.1.", "blk.2."), tensor.data)
    for name, shape in (("eh_proj", (64, 128)), ("enorm", 64), ("hnorm", 64)):
        writer.add_tensor(f"blk.2.nextn.{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    with ChatLlamaCpp(model=folder, draft_model="mtp", n_ctx=1024, **GREEDY) as chat:
        question = [about("What is it?", noise(0))]
        assert chat.invoke(question).text == chat.invoke(question, speculate=False).text
    assert proposals


@pytest.mark.parametrize(("family", "side_file"), LAYOUTS)
def test_plan_counts_the_head(family, side_file, tmp_path):
    path, planned = model_with_head(tmp_path, family, side_file=side_file), []
    for draft in (None, "mtp"):
        with LlamaCpp(model=path, draft_model=draft, max_batch_size=1, **GREEDY) as llm:
            planned.append(llm._session.lease().info.memory.host_bytes)
            head = runner_of(llm)._head
    sizes = re.findall(r"(?:KV|compute) buffer size = +([\d.]+)", " ".join(head._context.log))
    taken = sum(map(float, sizes)) * 2**20 + sum(f.stat().st_size for f in tmp_path.glob("mtp-*"))
    assert taken < planned[1] - planned[0] < 1.1 * taken + 2**20


def test_head_can_be_named_or_lie_beside_a_link(tmp_path, steps):
    path = model_with_head(tmp_path, "gemma4", alphabet_weights)
    (tmp_path / "links/MTP").mkdir(parents=True)
    head = (tmp_path / "mtp-m-F32.gguf").rename(tmp_path / "links/MTP/mtp-other.gguf")
    (link := tmp_path / "links/model.gguf").symlink_to(path)
    for model, draft in ((path, head), (link, "mtp")):
        steps.clear()
        with LlamaCpp(model=model, draft_model=draft, **GREEDY) as llm:
            assert llm.invoke("a") == string.ascii_lowercase[1:25] and len(steps) <= 16


@pytest.fixture
def parts(tmp_path):
    """The files of the repository that `hub` serves."""
    (folder := tmp_path / "files").mkdir()
    model_with_head(folder, "qwen35", alphabet_weights, side_file=True)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_head_is_downloaded_only_on_request_and_once(hub, steps):  # noqa: F811
    options = {"model": "owner/m-GGUF:F32", "mmproj": False, **GREEDY}
    LlamaCpp(**options).close()
    assert not any("mtp" in path for path in hub.asked)
    LlamaCpp(**options, draft_model="mtp").close()
    hub.asked.clear()
    with LlamaCpp(**options, draft_model="mtp") as llm:
        assert llm.invoke("a") == string.ascii_lowercase[1:25] and len(steps) <= 16
    assert hub.asked == []


def test_server_downloads_the_head_before_it_starts(hub):  # noqa: F811
    options = {"model": "owner/m-GGUF:F32", "mmproj": False, "draft_model": "mtp"}
    download_missing(ModelConfig("m", "chat", options).served())
    assert any(path.endswith("mtp-m-F32.gguf") for path in hub.asked)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["mtp-a-BF16.gguf", "mtp-a-Q8_0.gguf", "mmproj-F16.gguf"], "mtp-a-Q8_0.gguf"),
        (["b-Q4_0.gguf", "mtp-b-Q4_0.gguf", "MTP/mtp-a-F16.gguf"], "MTP/mtp-a-F16.gguf"),
        (["a-Q8_0.gguf", "mtp-head.gguf"], "mtp-head.gguf"),
        (["b-Q4_0.gguf", "mtp-b-Q4_0.gguf"], None),
    ],
)
def test_side_file_is_chosen_by_name(others, expected):
    assert _head_for("a-Q4_0.gguf", ["a-Q4_0.gguf", *others]) == expected


def test_head_that_cannot_work_is_refused_before_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("langchain_localllm._engines.llama_cpp.placement.load_weights", None)
    trunk = heads.without_head(heads.random_weights("qwen35"))
    bare = write_gguf(tmp_path / "bare.gguf", "qwen35", trunk)
    other = write_gguf(tmp_path / "other.gguf", "gemma4-assistant")
    for model, draft, message in (
        (bare, "mtp", "bare.gguf has none.*leave `draft_model` unset"),
        (bare, other, "head of another model: its architecture is gemma4"),
        (write_gguf(tmp_path / "dense.gguf", "glm4"), "mtp", "cannot run the multi-token head"),
    ):
        with pytest.raises(ModelInvalidRequestError, match=message):
            LlamaCpp(model=model, draft_model=draft)


def test_release_without_heads_still_loads_other_models(tmp_path, monkeypatch):
    monkeypatch.delattr(llama_cpp, "llama_set_embeddings_nextn")
    path = model_with_head(tmp_path, "glm4moe")
    LlamaCpp(model=path).close()
    with pytest.raises(ImportError, match="lacks llama_set_embeddings_nextn"):
        LlamaCpp(model=path, draft_model="mtp")


def test_a_folder_named_mtp_is_not_taken_for_the_draft_model(tmp_path, monkeypatch):
    (tmp_path / "mtp").mkdir()
    (file := tmp_path / "models.toml").write_text('[models.a]\nmodel = "a"\ndraft_model = "mtp"')
    monkeypatch.chdir(tmp_path)
    assert absolute_paths(LlamaCppOptions(model="a", draft_model="mtp")) == {}
    assert read_config(file)[0].options["draft_model"] == "mtp"
