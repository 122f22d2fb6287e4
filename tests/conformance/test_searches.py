"""`best_of` and beam search on the real engines."""

import pytest

from tests.support.engines import info

pytestmark = pytest.mark.short

STORY = "My favourite thing is"


def scored(llm, **options):
    [generations] = llm.generate([STORY], logprobs=0, **options).generations
    contents = [g.generation_info["logprobs"]["content"] for g in generations]
    totals = [sum(entry["logprob"] for entry in content) for content in contents]
    return [(g.text, total) for g, total in zip(generations, totals, strict=True)]


def test_best_of_returns_the_likeliest_of_the_same_samples(engine):
    with engine.llm(
        **engine.exact(), temperature=1.5, seed=7, max_tokens=4, ignore_eos=True
    ) as llm:
        tried = scored(llm, n=6)
        best = [text for text, _ in sorted(tried, key=lambda pair: -pair[1])[:2]]
        assert (
            [text for text, _ in scored(llm, n=2, best_of=6)] == best != [t for t, _ in tried[:2]]
        )
        assert "".join(llm.stream(STORY, best_of=6)) == best[0]


def test_beams_are_those_of_a_search_by_hand(engine):
    with engine.llm(**engine.exact(), ignore_eos=True) as llm:
        beams = [("", 0)]
        for _ in range(4):
            grown = [
                (text + option["token"], total + option["logprob"])
                for text, total in beams
                for entry in info(llm, STORY + text, max_tokens=1, logprobs=3)["logprobs"][
                    "content"
                ]
                for option in entry["top_logprobs"]
            ]
            beams = sorted(grown, key=lambda beam: -beam[1])[:3]
        found = scored(llm, use_beam_search=True, n=3, max_tokens=4)
        wide = scored(llm, use_beam_search=True, best_of=3, max_tokens=4)
    assert [text for text, _ in found] == [text for text, _ in beams]
    assert [total for _, total in found] == pytest.approx([total for _, total in beams], abs=0.01)
    assert [text for text, _ in wide] == [found[0][0]]


@pytest.mark.trained
def test_length_penalty_and_early_stopping(engine):
    options = {"use_beam_search": True, "best_of": 3, "max_tokens": 8, "stop": [".", ","]}
    with engine.llm(**engine.exact(), **options) as llm:

        def length(**more):
            prompts = ["My favourite colour is", "The answer is", "He said no"]
            return llm.generate(prompts, **more).llm_output["token_usage"]["completion_tokens"]

        patient = length(length_penalty=20)
        assert length(length_penalty=0) < patient
        assert length(length_penalty=20, early_stopping=True) < patient
