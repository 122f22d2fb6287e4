"""A long run of like characters is tokenized safely by every pre-tokenizer, on a small stack."""

import base64
import random
import re

import pytest
from gguf import GGUFReader, GGUFWriter

from langchain_localllm._engines.llama_cpp import native
from tests.support.models import llama_cpp_source, made_once, vocabulary_file
from tests.support.processes import assert_runs

UNITS = [
    "A",
    "a",
    "-",
    " ",
    "\n",
    "7",
    "汉",
    "é",
    "e\u0301",
    "😀",
    "/\n",
    "a ",
    " \n",
    "aB",
    "\u3000",
]
# These drop white space, or need another kind of vocabulary, and so spell no text of GPT-2's.
LOSSY = ("whitespace", "soprano", "gemma4", "sarvam-moe", "domyn-small", "mmbert")
SCRIPT = """
    import threading
    from langchain_localllm import LlamaCpp

    def check(path, is_lossy):
        with LlamaCpp(model=path, vocab_only=True) as llm:
            for text in TEXTS:
                found = []
                before = threading.stack_size(256 << 10)
                thread = threading.Thread(target=lambda: found.extend(llm.tokenize(text)))
                thread.start(), thread.join(), threading.stack_size(before)
                assert found and (is_lossy or llm.detokenize(found) == text), (path, text[:9])
"""


def small_vocabulary():
    """GPT-2's bytes and first merges, which load at once."""

    def make(path):
        fields = GGUFReader(vocabulary_file("gpt-2")).fields
        tokens = fields["tokenizer.ggml.tokens"].contents(slice(1256))
        merges = fields["tokenizer.ggml.merges"].contents(slice(1000))
        path.write_text("\n".join(tokens + merges), "utf-8")

    lines = made_once("gpt-2-first-merges.txt", make).read_text("utf-8").split("\n")
    return lines[:1256], lines[1256:]


def with_pre_tokenizer(name, folder, *, adds_ends=False):
    tokens, merges = small_vocabulary()
    writer = GGUFWriter(path := folder / f"{name}.gguf", "llama")
    (
        writer.add_context_length(64),
        writer.add_tokenizer_model("gpt2"),
        writer.add_tokenizer_pre(name),
    )
    writer.add_token_list([*tokens, "<s>", "</s>"]), writer.add_token_merges(merges)
    writer.add_token_types([1] * len(tokens) + [3, 3])
    writer.add_bos_token_id(len(tokens)), writer.add_eos_token_id(len(tokens) + 1)
    writer.add_add_bos_token(adds_ends), writer.add_add_eos_token(adds_ends)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    return path


def assert_safe(names, folder, length):
    texts = f"TEXTS = ['Say ' + unit * ({length} // len(unit)) + '</s>.' for unit in {UNITS!a}]"
    checks = (f"check({str(with_pre_tokenizer(n, folder))!r}, {n in LOSSY})" for n in names)
    assert_runs(SCRIPT, texts, *checks, timeout=1200)


def test_pre_tokenizers_that_recurse(tmp_path):
    assert_safe(["gpt-4o", "tekken", "deepseek-v3", "falcon", "exaone-moe"], tmp_path, 2000)


@pytest.mark.slow
def test_every_pre_tokenizer(tmp_path):
    source = (llama_cpp_source() / "src" / "llama-vocab.cpp").read_text("utf-8")
    names = re.findall(r'if \(\s*tokenizer_pre == "([^"]+)"', source)
    assert len(names) > 50
    assert_safe(names, tmp_path, 2000)


def long_texts():
    rng = random.Random(0)

    def jumble(*pieces):
        return "".join(rng.choices(pieces, k=500))

    yield base64.b64encode(rng.randbytes(900)).decode()
    yield jumble(*"ACGT") * 2
    yield jumble("我们", "今天", "的", "天气", "很好", "、", "。", "学习", "模型")
    yield jumble("ภาษา", "ไทย", "ไม่มี", "ช่องว่าง", "ระหว่าง", "คำ")
    yield jumble('{"id":', "1234,", '"name":"', "Ann", '"},', "[", "]", "it's", "<|endoftext|>")
    yield "Title\n" + "=" * 700 + "\n" + " " * 700 + "x" + "A" * 700


@pytest.mark.parametrize("name", ["qwen2", "deepseek-coder", "gemma-4"])
def test_windows_give_the_tokens_of_the_whole_text(name):
    native.initialize()
    weights = native.Weights(vocabulary_file(name), {"vocab_only": True})
    for text in map(str.encode, long_texts()):
        assert weights.tokenize(text) == weights._tokenize_whole(text, False, True)


def test_document_has_its_markers_once(tmp_path):
    native.initialize()
    path = with_pre_tokenizer("gpt-4o", tmp_path, adds_ends=True)
    weights, text = native.Weights(path, {"vocab_only": True}), b"a" * 600 + b"</s>"
    tokens = weights.tokenize(text, as_document=True)
    assert tokens == [weights.bos, *weights.literal(text.decode()), weights.eos]
    assert tokens == weights._tokenize_whole(text, True, False)
