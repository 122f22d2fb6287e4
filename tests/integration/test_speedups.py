"""Drafts, snapshots and shared prefixes save work, and change no reply."""

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from benchmarks.conversation_cases import OFFICE
from langchain_localllm._runtime.scheduling.runner import MAX_DRAFT_TOKENS
from tests.integration.test_architectures import CACHES, load_options
from tests.support.calls import calls_of
from tests.support.engines import LLAMA_CPP, TRANSFORMERS, assert_same_but_for_a_tie, info
from tests.support.models import EMBEDDER, NATIVE_TOOLS, SMALL, gguf
from tests.support.tiny import tiny_gguf

SENTENCE = "The old lighthouse keeper rowed across the bay to fetch bread, oil and letters.\n"
COPY = SENTENCE * 2 + "The old"


@pytest.fixture(params=[LLAMA_CPP, TRANSFORMERS], ids=lambda engine: engine.name)
def engine(request):
    return request.param


def tokens_run(steps):
    return sum(len(entry.tokens) for step in steps for entry in step)


def test_drafts_save_passes_and_change_neither_greedy_nor_seeded_text(engine, steps):
    with engine.llm(**engine.exact(), max_tokens=24, logprobs=2) as llm:
        plain = info(llm, COPY, speculate=False)
        assert len(steps) == 24
        assert_same_but_for_a_tie(plain, info(llm, COPY))
        assert len(steps) < 24 + 10
        steps.clear()
        for seed in range(3):
            hot = llm.bind(temperature=1.5, seed=seed, repetition_penalty=1.05, max_tokens=12)
            assert hot.invoke(COPY) == hot.invoke(COPY, speculate=False)
    assert any(entry.rows > 1 for step in steps for entry in step)


def test_prediction_and_earlier_replies_save_passes_and_change_no_text(engine, steps):
    with engine.llm(**engine.exact(), max_tokens=20, prompt_cache_key="drafts") as llm:
        plain = llm.invoke("Days: Monday, Tuesday,", speculate=False)
        edited = plain.replace("Friday", "a holiday")
        for prompt, options in [("Days", {"prediction": edited}), ("The days", {})]:
            steps.clear()
            drafted = llm.invoke(prompt := f"{prompt}: Monday, Tuesday,", **options)
            assert sum(len(e.tokens) for step in steps[1:] for e in step) > len(steps) + 3
            assert drafted == llm.invoke(prompt, speculate=False)


@pytest.mark.parametrize(("runs_on", "name"), CACHES)
def test_warmed_prefix_serves_one_question_after_another(runs_on, name):
    system, options = ("system", SENTENCE * 4), {**load_options(runs_on, name), "max_tokens": 2}
    with runs_on.chat(**options) as chat:
        read = chat.warm([system])
        for question in ("Who?", "Where to?"):
            usage = chat.invoke([system, question]).usage_metadata
            assert usage["input_token_details"]["cache_read"] >= read > 60


@pytest.mark.parametrize("runs_on", [LLAMA_CPP, TRANSFORMERS], ids=lambda engine: engine.name)
def test_drafts_on_a_sliding_window(runs_on, steps):
    options = {**load_options(runs_on, "exaone4"), "max_tokens": 40, "logprobs": 2}
    with runs_on.llm(**options, ignore_eos=True) as llm:
        # Random weights copy nothing by themselves, so they choose between two words.
        bias = dict.fromkeys(llm.tokenize(" cat dog"), 50)
        runs = [info(llm, " cat dog dog" * 8, logit_bias=bias, speculate=s) for s in (False, True)]
    assert_same_but_for_a_tie(*runs, 0.01)
    assert any(entry.rows > 1 for step in steps for entry in step)


def test_draft_model(steps):
    options = {**LLAMA_CPP.exact(), "max_tokens": 16, "logprobs": 2}
    with LLAMA_CPP.llm(**options, draft_model=gguf(SMALL)) as llm:
        drafted = info(llm, "1, 2, 3, 4,")
        assert len(steps) < 8
        assert_same_but_for_a_tie(info(llm, "1, 2, 3, 4,", speculate=False), drafted)
    for wrong, match in ((tiny_gguf("mamba"), "recurrent"), (gguf(EMBEDDER, "f32"), "embedding")):
        with pytest.raises(ModelInvalidRequestError, match=match):
            LLAMA_CPP.llm(**options, draft_model=wrong)


def test_forced_tokens_take_no_pass_of_their_own(llm, steps):
    keys = '{"name_of_the_capital_city": "(Paris|Lyon)", "is_on_the_river_seine": (true|false)}'
    result = info(llm, "France:", regex=keys.replace("{", r"\{").replace("}", r"\}"), max_tokens=60)
    assert "Paris" in result["text"] and result["usage_metadata"]["output_tokens"] > 3 * len(steps)


def test_call_takes_a_few_passes_and_is_the_one_written_token_by_token(steps):
    with LLAMA_CPP.chat(NATIVE_TOOLS, max_tokens=60) as chat:
        bound, request = chat.bind_tools(OFFICE.tools[1:3]), OFFICE.requests[2]
        plain = bound.invoke(request, speculate=False)
        undrafted = sum(any(entry.rows for entry in step) for step in steps)
        steps.clear()
        assert calls_of(bound.invoke(request)) == calls_of(plain) != []
    assert len(steps) <= 8 < undrafted
    assert all(entry.rows > 1 for [entry] in steps) and any(entry.unread for [entry] in steps)


@pytest.mark.parametrize(
    ("runs_on", "name"), [*CACHES, (LLAMA_CPP, "llama"), (TRANSFORMERS, "llama")]
)
def test_opening_that_is_drafted_with_the_prompt_is_taken_back(runs_on, name, steps):
    """Random weights never open a call."""
    options = {**load_options(runs_on, name), "max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    with runs_on.chat(**options, prefix_cache_bytes=0, review_calls=False) as chat:
        bound = chat.bind_tools(OFFICE.tools[:1])
        plain = bound.invoke(SENTENCE, speculate=False)
        undrafted = tokens_run(steps)
        steps.clear()
        drafted = bound.invoke(SENTENCE)
    assert_same_but_for_a_tie(plain.response_metadata, drafted.response_metadata, 0.01)
    assert tokens_run(steps) <= undrafted + MAX_DRAFT_TOKENS  # The prompt is not read again.
    is_drafted = next(entry.rows for [entry] in steps if entry.rows) > 1
    assert is_drafted or name in ("qwen3_5", "lfm2", "mamba")


def test_drafts_stop_where_the_grammar_forbids_them(steps):
    with LLAMA_CPP.llm(max_tokens=30) as llm:
        words = "The old lighthouse keeper rowed across the"
        assert llm.invoke(SENTENCE * 2, regex=words + " (sea|lake)").startswith(words)
        [bay] = llm.tokenize(" bay")
    assert all(bay not in entry.tokens for step in steps[1:] for entry in step)


@pytest.mark.parametrize(
    ("runs_on", "name"), [*CACHES, (LLAMA_CPP, "llama"), (TRANSFORMERS, "llama")]
)
def test_prefixes_are_read_once(runs_on, name, steps):
    options = {**load_options(runs_on, name), "max_tokens": 4, "ignore_eos": True, "logprobs": 2}
    with runs_on.llm(**options, prefix_cache_bytes=0) as cold, runs_on.llm(**options) as warm:
        shared = SENTENCE * 10
        length = warm.get_num_tokens(shared)
        prompts = [shared + ending * 20 for ending in (" one", " two", " three")]
        results = warm.generate(prompts, n=2).generations
        assert tokens_run(steps) < length + 6 * 25
        for prompt, generations in zip(prompts, results, strict=True):
            assert_same_but_for_a_tie(info(cold, prompt), generations[1].generation_info, 0.01)

        # As when a template writes the last turn anew, without its reasoning.
        talk = "Quite another talk. " * 20
        warm.invoke(talk + "<think>")
        rewritten = info(warm, talk + "The answer. And a new question?")
        cached = rewritten["usage_metadata"]["input_token_details"]["cache_read"]
        assert cached >= warm.get_num_tokens(talk) - 16
        assert_same_but_for_a_tie(
            info(cold, talk + "The answer. And a new question?"), rewritten, 0.01
        )


def test_model_chooses_how_to_split_forced_punctuation():
    with LLAMA_CPP.llm(max_tokens=8) as llm:
        wanted = llm.tokenize('a"}},')
        assert wanted[:2] != llm.tokenize('a"}}')[:2]
        options = {"choices": ['a"}}]', 'a"}},', "b"], "logit_bias": dict.fromkeys(wanted, 50)}
        entries = info(llm, "Go", **options, logprobs=0)["logprobs"]["content"]
        assert [e["token"] for e in entries] == [llm.detokenize([token]) for token in wanted]
