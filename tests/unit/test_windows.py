"""How long texts are split for an encoder, with a stand-in for its tokenizer."""

import random
import re

import numpy as np
import pytest
from langchain_core.exceptions import ContextOverflowError

from langchain_localllm._engines.relevance import relevance
from langchain_localllm._session.windows import Input, PairReader, TextReader, split

LIMIT = 64
PARTS = ["word ", "A sentence ends. ", "\n", " " * 300, "雪", "。", "x" * 150 + " ", "a" * 99, "🙂"]


class Counter:
    """Two markers, and a token for each sign or three letters. A very long word is one token."""

    def __init__(self):
        self.read = self.longest = 0

    def __call__(self, text):
        text = text if isinstance(text, str) else " ".join(text)
        self.read, self.longest = self.read + len(text), max(self.longest, len(text))
        return 2 + len(re.findall(r"[a-z]{101,}|[a-z]{1,3}|\S", text))


@pytest.mark.parametrize("seed", range(8))
def test_windows_fit_and_cover_the_text(seed):
    chance, count = random.Random(seed), Counter()
    text = "".join(part * chance.randint(1, 40) for part in chance.choices(PARTS, k=30))
    windows = list(split(text, count, LIMIT))
    assert count.read < 25 * len(text)
    assert "".join(window.text for window in windows) == text
    assert all(window.tokens == count(window.text) <= LIMIT for window in windows)
    assert len(windows) <= 1.5 * count(text) / (LIMIT - 2) + 1


def test_windows_end_between_words():
    text = " ".join(f"number {n}" for n in range(500))
    assert all(window.text.endswith(" ") for window in list(split(text, Counter(), LIMIT))[:-1])


def test_fact_on_any_border_is_whole_in_one_window():
    for before in range(200):
        document = "word " * before + "the key is here " + "word " * 50
        windows = PairReader(Counter(), LIMIT).windows(("where?", document))
        assert any("the key is here" in window.value[1] for window in windows)
        assert all(window.tokens <= LIMIT for window in windows)


@pytest.mark.parametrize("unit", ["some words. ", "雪", "a" * 99 + " "], ids=["en", "zh", "long"])
def test_work_is_linear_in_the_text(unit):
    def work(reader, count, text):
        reader.head(text), reader.windows(text)
        return count.read, count.longest

    costs = []
    for repeats in (2000 // len(unit) + 100, 20_000 // len(unit) + 1000):
        text, single, paired = unit * repeats, Counter(), Counter()
        costs.append(
            work(TextReader("doc: ", single, LIMIT), single, text)
            + work(PairReader(paired, LIMIT), paired, (text, text))
        )
    assert (np.divide(costs[1], costs[0]) <= [11, 1, 11, 1]).all()


def test_cutting_reads_only_the_start():
    count = Counter()
    head = TextReader("", count, LIMIT).head("word " * 1_000_000)
    assert head.tokens > LIMIT and count.read < 2000


@pytest.mark.parametrize("text", [" " * 5000 + "end", "ab " * 55 + " " * 250 + "z" * 500])
def test_text_that_fits_is_left_whole(text):
    assert TextReader("", Counter(), LIMIT).head(text) == Input(text, Counter()(text))


def test_only_a_query_that_crowds_out_its_document_is_cut():
    for words, is_cut in ((40, False), (50, True)):
        reader = PairReader(Counter(), LIMIT)
        windows = reader.windows(("why " * words, "so " * 100))
        assert reader.has_cut_query == is_cut == (windows[0].value[0] != "why " * words)


def test_prefix_that_fills_the_window_is_refused():
    with pytest.raises(ContextOverflowError, match="Shorten the prefix"):
        TextReader("a " * LIMIT, Counter(), LIMIT).windows("word " * 100)


def test_mean_is_by_length_and_keeps_the_vectors_length():
    inputs = [Input("", 0, weight=4), Input("", 0, weight=3)]
    mean = TextReader("", Counter(), LIMIT).combine(inputs, 2 * np.eye(2))
    assert np.allclose(mean, [1.6, 1.2])


def test_relevance_of_one_and_of_two_logits():
    assert np.allclose(relevance([[0], [-1000], [np.log(3)]]), [[0.5], [0], [0.75]])
    assert np.allclose(relevance([[5, 5 + np.log(3)]]), [[0.75]])
