"""The benchmark's scorer accepts the leaderboard's own answers and little else."""

import os
from pathlib import Path

import pytest

from benchmarks.bfcl import Case, is_right, load_cases
from langchain_localllm._chat.formats.families import FAMILIES
from langchain_localllm._chat.grammar.reply import reply_grammar
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._chat.syntax import ReplyStart
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from tests.support.calls import WEATHER
from tests.support.scripted import ByteVocabulary

EXPECTED = [{"get_weather": {"city": [city], "days": ["", 1]}} for city in ("New York", "Lima")]
CASE = Case("two", "parallel", [], [WEATHER], EXPECTED)
LIMA = ("get_weather", {"city": "Lima"})
needs_bfcl = pytest.mark.skipif("BFCL_DIR" not in os.environ, reason="BFCL_DIR is not set")


@pytest.mark.parametrize(
    ("other", "right"),
    [
        (("get_weather", {"city": "new york", "days": 1}), True),
        (("get_weather", {"city": "New York", "days": 2}), False),
        (("get_weather", {"city": "New York", "days": True}), False),
        (("get_weather", {"city": "New York", "unit": "C"}), False),
        (("get_weather", {}), False),
        (("get_weather", None), False),
        (("get_time", {"city": "New York"}), False),
        (LIMA, False),
    ],
)
def test_scoring(other, right):
    assert is_right(CASE, [LIMA, other]) == right
    assert not is_right(CASE, [other])


@needs_bfcl
def test_slices_do_not_overlap():
    tune, report = (
        {c.id for c in load_cases(Path(os.environ["BFCL_DIR"]), part, 999)}
        for part in ("tune", "report")
    )
    assert len(tune) == len(report) == 520 and tune.isdisjoint(report)


@needs_bfcl
@pytest.mark.parametrize("family", ["generic", "lfm2", "gemma4", "qwen3-coder"])
def test_real_schemas_compile_in_each_syntax(family):
    compiler = GrammarCompiler(ByteVocabulary())
    for case in load_cases(Path(os.environ["BFCL_DIR"]), "tune", 25):
        plan = ReplyPlan(Toolset.of(case.tools))
        source = reply_grammar(plan, FAMILIES[family].syntax, ReplyStart(), {})
        assert compiler.compile(source).start(()).allowed().any()
