"""Each sampling option has its effect on the real engine, or is refused there by name."""

import math

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._engines.registry import ENGINES
from tests.support.engines import Tokens, info

pytestmark = pytest.mark.short

OPTIONAL = {name for spec in ENGINES.values() for name in spec.honours}
STORY = "My favourite thing is"
LOOP = "Sam, Tom, Sam, Tom, Sam, Tom, Sam, Tom,"
LOOPED = [" Sam", ",", " Tom", ",", " Sam", ","]
UNFILTERED = {"temperature": 1, "top_k": -1, "top_p": 1}
WILD = {**UNFILTERED, "temperature": 2, "seed": 1, "max_tokens": 4}


def tokens_of(result):
    """The tokens as the model wrote them, with any space that a reply's text leaves out."""
    return [entry["token"] for entry in result["raw_logprobs"]["content"]]


def is_refused(llm, **options):
    """Whether the engine lacks one of these. If so, the error must name those that have it."""
    lacking = [name for name in options if name in OPTIONAL.difference(llm._engine.honours)]
    if lacking:
        with pytest.raises(ModelInvalidRequestError, match=r"has no `\w+`.*has it: \w"):
            llm.invoke(STORY, **options)
    return bool(lacking)


def first_tokens(llm, n=40, **options):
    """What `n` draws at one position gave, and the twenty likeliest with their probabilities."""
    [generations] = llm.generate(
        [STORY], **{**UNFILTERED, "n": n, "max_tokens": 1, "seed": 0, "logprobs": 20, **options}
    ).generations
    entries = [e for g in generations for e in g.generation_info["logprobs"]["content"]]
    likeliest = {top["token"]: math.exp(top["logprob"]) for top in entries[0]["top_logprobs"]}
    return [entry["token"] for entry in entries], likeliest


def test_option_works_in_the_constructor_in_bind_and_in_a_call(engine, chat):
    [first] = tokens_of(chat.invoke("Hi", max_tokens=1, min_tokens=1, logprobs=0).response_metadata)
    options = {
        "temperature": 1.2, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "seed": 3,
        "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1,
        "logit_bias": {chat.tokenize(first)[0]: -100}, "logprobs": 1, "n": 1, "max_tokens": 6,
        "min_tokens": 2, "stop": ["zzz"], "stop_token_ids": [7], "ignore_eos": True,
    }  # fmt: skip
    with engine.chat(**options) as configured:
        replies = [
            configured.invoke("Hi"),
            chat.bind(**options).invoke("Hi"),
            chat.invoke("Hi", **options),
        ]
    [tokens] = {tuple(tokens_of(reply.response_metadata)) for reply in replies}
    assert first not in tokens


def test_neighbouring_seeds_share_no_samples(llm):
    runs = (llm.generate([STORY], **{**WILD, "n": 4, "seed": seed}) for seed in (1, 2))
    assert len({generation.text for run in runs for generation in run.generations[0]}) == 8


def test_seed_repeats_and_other_seeds_differ(llm):
    llm.invoke(STORY, max_tokens=1)
    texts = [llm.invoke(STORY, **{**WILD, "seed": seed}) for seed in (1, 1, 2**40, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4


@pytest.mark.parametrize(
    "narrow",
    [
        *({"temperature": 1e-4}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}),
        *({"tfs": 1e-9}, {"epsilon_cutoff": 10_000}),
    ],
    ids=str,
)
def test_narrowest_setting_is_greedy(llm, narrow):
    if not is_refused(llm, **narrow):
        greedy = llm.invoke(STORY, max_tokens=4)
        assert llm.invoke(STORY, **WILD) != greedy
        assert llm.invoke(STORY, **{**WILD, **narrow}) == greedy


@pytest.mark.trained
def test_top_a_keeps_what_is_above_the_square_of_the_likeliest(llm):
    if is_refused(llm, top_a=1):
        return
    unfiltered, likeliest = first_tokens(llm)
    kept = {token for token, p in likeliest.items() if p >= max(likeliest.values()) ** 2}
    assert len(kept) < 20 and set(first_tokens(llm, top_a=1)[0]) <= kept
    assert not set(unfiltered) <= kept
    if llm.provider == "aphrodite":
        with pytest.raises(ModelInvalidRequestError, match="at most 1"):
            llm.invoke(STORY, top_a=1e6)
    else:
        assert set(first_tokens(llm, 8, top_a=1e6)[0]) == {next(iter(likeliest))}


def test_narrowest_typical_p_leaves_one_token(llm):
    if not is_refused(llm, typical_p=1e-9):
        assert len(set(first_tokens(llm, 8)[0])) > 1
        assert len(set(first_tokens(llm, 8, typical_p=1e-9)[0])) == 1


@pytest.mark.trained
def test_cutoffs_are_in_units_of_1e_4(llm):
    if is_refused(llm, epsilon_cutoff=3) and is_refused(llm, eta_cutoff=3):
        return
    unfiltered, likeliest = first_tokens(llm)
    *_, third, fourth = list(likeliest.values())[:4]
    drawn, _ = first_tokens(llm, epsilon_cutoff=(third + fourth) / 2 * 1e4)
    assert set(drawn) == set(list(likeliest)[:3])
    # Eta's threshold is lower than its value, by the model's entropy.
    mild, strong = (set(first_tokens(llm, eta_cutoff=eta)[0]) for eta in (1e-3, 9000))
    assert len(strong) < len(set(unfiltered)) and len(mild) > len(strong) > 1


@pytest.mark.trained
def test_xtc_drops_the_likeliest_tokens(llm):
    if not is_refused(llm, xtc_probability=1):
        _, likeliest = first_tokens(llm, 1)
        names, chances = list(likeliest), list(likeliest.values())
        for kept in (1, 3):
            threshold = (chances[kept] + chances[kept + 1]) / 2
            options = {"xtc_probability": 1, "xtc_threshold": threshold}
            drawn, _ = first_tokens(llm, 80, **options)
            assert set(drawn).isdisjoint(names[:kept]) and names[kept] in drawn


@pytest.mark.slow_on("transformers", "ctransformers")
@pytest.mark.trained
def test_mirostat_steers_surprise_and_leaves_other_callers_alone(llm):
    if is_refused(llm, mirostat_mode=2):
        return
    steered = {"temperature": 1, "mirostat_mode": 2, "max_tokens": 24, "ignore_eos": True}

    def surprise(**options):
        [results] = llm.generate([STORY], **steered, **options, n=4, logprobs=0).generations
        entries = [e for g in results for e in g.generation_info["logprobs"]["content"]]
        return -sum(entry["logprob"] for entry in entries) / len(entries)

    greedy = llm.invoke(STORY, max_tokens=24, ignore_eos=True)
    assert llm.invoke(STORY, **steered, mirostat_tau=0, mirostat_eta=0) == greedy
    # Without adapting, the limit stays at 2 bits, which nearly always leaves one token.
    assert llm.invoke(STORY, **steered, mirostat_tau=0.5, mirostat_eta=0) == greedy
    # Adapting lifts the limit after one sure token. A single sample may still be the greedy text.
    adapting = {**steered, "mirostat_tau": 0.5, "mirostat_eta": 50, "max_tokens": 12}
    assert len(set(llm.batch(["The United States of"] * 8, **adapting))) > 1
    assert surprise(mirostat_tau=10) > surprise(mirostat_tau=1) + 0.5
    alone = llm.invoke(STORY, **WILD)
    stream = llm.stream(STORY, **steered)
    next(stream)
    assert llm.invoke(STORY, **WILD) == alone
    stream.close()


def test_draws_follow_the_models_probabilities(llm):
    drawn, likeliest = first_tokens(llm, 150, temperature=0.5, top_k=2)
    (best, p), (second, q) = list(likeliest.items())[:2]
    assert set(drawn) == {best, second}
    assert drawn.count(best) / 150 == pytest.approx(p**2 / (p**2 + q**2), abs=0.13)


def looped(llm, **options):
    return tokens_of(info(llm, LOOP, max_tokens=6, logprobs=0, **options))


@pytest.mark.trained
def test_repetition_penalty_sees_the_prompt_within_its_window(llm):
    penalised = looped(llm, repetition_penalty=50)
    assert looped(llm) == LOOPED and len(set(penalised)) == 6 and " Sam" not in penalised
    if not is_refused(llm, last_n_tokens=1):
        assert looped(llm, repetition_penalty=50, last_n_tokens=1) == LOOPED


@pytest.mark.parametrize(
    ("penalty", "repeats"), [("presence_penalty", 1), ("frequency_penalty", 2)]
)
def test_penalty_is_subtracted_exactly(llm, penalty, repeats):
    """A biased token is written until the penalty outweighs its lead, to within 0.2."""
    [cat] = llm.tokenize(" cat")
    [dog] = llm.tokenize(" dog")

    def entry(count, bias):
        options = {"logit_bias": {cat: 90, dog: bias}, "logprobs": 0, "max_tokens": 1}
        return info(llm, STORY + " cat" * count, **options)["logprobs"]["content"][0]["logprob"]

    lead = entry(repeats, 0) - entry(repeats, 1000)
    for margin, last in ((0.2, " cat"), (-0.2, " dog")):
        # A negative penalty rewards " cat" for each time it has come, which a regex forces.
        bias = {cat: 50, dog: 50 + lead + 0.5 * repeats - margin}
        options = {penalty: -0.5, "logit_bias": bias, "regex": f"( cat){{{repeats}}}( cat| dog)"}
        assert llm.invoke(STORY, **options) == " cat" * repeats + last


@pytest.mark.trained
def test_dry_breaks_a_loop_within_its_settings(llm):
    if is_refused(llm, dry_multiplier=1):
        return
    assert looped(llm, dry_multiplier=5) != LOOPED
    assert looped(llm, dry_multiplier=0.01, dry_base=1.01) == LOOPED
    assert looped(llm, dry_multiplier=0.01, dry_base=10) != LOOPED
    for harmless in (
        {"dry_allowed_length": 30},
        {"dry_range": 3},
        {"dry_sequence_breakers": [","]},
    ):
        assert looped(llm, dry_multiplier=5, **harmless) == LOOPED


def test_logit_bias_bans_and_characters_split_over_tokens(llm):
    [cat] = llm.tokenize(" cat")
    for key in (cat, str(cat)):
        assert llm.invoke(STORY, logit_bias={key: 100}, max_tokens=2) == " cat cat"
    assert " Sam" not in looped(llm, custom_token_bans=llm.tokenize(" Sam"))
    text = "雪🙂鱻"
    assert len(llm.tokenize(text)) > len(text)
    assert [chunk for chunk in llm.stream(STORY, choices=[text]) if chunk] == list(text)


@pytest.mark.trained
def test_logprobs_are_the_models_own(llm):
    plain, biased = (
        info(llm, LOOP, max_tokens=1, logprobs=True, top_logprobs=30, **options)["logprobs"][
            "content"
        ][0]
        for options in ({}, {"logit_bias": {500: 100}})
    )
    scores = [entry["logprob"] for entry in plain["top_logprobs"]]
    assert plain["token"] == " Sam" and plain["logprob"] == scores[0] == max(scores)
    assert len(scores) == 30 and 0.2 < sum(map(math.exp, scores)) <= 1
    assert biased["logprob"] < -5 and biased["top_logprobs"][0]["token"] == " Sam"


def test_prompt_logprobs_are_those_of_generating_the_same_tokens(llm):
    if not is_refused(llm, prompt_logprobs=2):
        [written] = info(llm, LOOP, max_tokens=1, logprobs=2)["logprobs"]["content"]
        result = info(llm, LOOP + " Sam", max_tokens=2, prompt_logprobs=2)
        first, *_, read = entries = result["prompt_logprobs"]["content"]
        assert "".join(entry["token"] for entry in entries) == LOOP + " Sam"
        assert first["logprob"] is None and len(read["top_logprobs"]) == 2
        assert read["logprob"] == pytest.approx(written["logprob"], abs=1e-3)


def test_n_generations_also_under_a_streaming_handler(llm, chat):
    result = llm.generate([STORY, LOOP], n=3, min_tokens=4, **WILD)
    assert [len({g.text for g in generations}) for generations in result.generations] == [3, 3]
    read = llm.get_num_tokens(STORY) + llm.get_num_tokens(LOOP)
    assert result.llm_output["token_usage"] == {
        "prompt_tokens": read,
        "completion_tokens": 24,
        "total_tokens": read + 24,
    }
    streaming = chat.model_copy(update={"streaming": True})
    longer = {**WILD, "max_tokens": 12}  # Two samples can share the likeliest few tokens.
    [generations] = streaming.generate_prompt(
        [chat._convert_input("Hi")], n=3, callbacks=[Tokens()], **longer
    ).generations
    streaming.close()
    assert len({generation.text for generation in generations}) == 3
    for model in (llm, chat):
        with pytest.raises(ModelInvalidRequestError, match="generate"):
            list(model.stream("Hi", n=2))


def test_end_token_min_tokens_and_ignore_eos(llm):
    end = min(llm._session.lease().info.vocabulary.end_ids)

    def outcome(**options):
        result = info(llm, STORY, max_tokens=5, logit_bias={end: 100}, **options)
        return (
            bool(result["text"]),
            result["usage_metadata"]["output_tokens"],
            result["finish_reason"],
        )

    assert outcome() == (False, 1, "stop")
    assert outcome(min_tokens=2) == (True, 3, "stop")
    assert outcome(ignore_eos=True) == (False, 5, "length")


def test_special_tokens_are_skipped_spelled_or_spaced(llm):
    marker = "<|endoftext|>"
    forced = llm.bind(logit_bias={llm.tokenize(marker)[0]: 100}, ignore_eos=True, max_tokens=2)
    spelled = forced.bind(skip_special_tokens=False)
    assert (forced.invoke(STORY), spelled.invoke(STORY)) == ("", marker * 2)
    assert spelled.invoke(STORY, spaces_between_special_tokens=True) == f"{marker} {marker}"


@pytest.mark.trained
def test_stop_string_and_stop_token(llm):
    assert "".join(llm.stream(LOOP, stop=[", Tom, S"])) == " Sam"
    stopped = info(llm, LOOP, stop=[*"12345", ", Tom, S"])
    assert (stopped["text"], stopped["finish_reason"]) == (" Sam", "stop")
    assert llm.invoke(LOOP, stop_token_ids=llm.tokenize(" Tom")) == " Sam,"


@pytest.mark.trained
def test_prompt_is_echoed_only_when_asked(llm):
    assert llm.invoke(LOOP, max_tokens=2) == " Sam,"
    echoing = llm.bind(max_tokens=2, echo=True)
    assert echoing.invoke(LOOP) == "".join(echoing.stream(LOOP)) == LOOP + " Sam,"


@pytest.mark.trained
def test_loop_is_stopped(llm):
    result = info(llm, LOOP, max_tokens=40, stop_on_repetition={"repeats": 2, "min_tokens": 8})
    assert (result["text"], result["finish_reason"]) == (" Sam, Tom," * 2, "repetition")


def test_hooks_run_on_transformers_and_are_refused_elsewhere(llm):
    def only_cats(input_ids, scores):
        return scores.index_fill(1, input_ids.new_tensor(llm.tokenize(" cat")), 1e4)

    def after_two(input_ids, scores):
        return input_ids.shape[1] == llm.get_num_tokens(STORY) + 2

    if not is_refused(llm, logits_processor=[only_cats], stopping_criteria=[after_two]):
        hooks = {"logits_processor": [only_cats], "stopping_criteria": [after_two]}
        assert llm.invoke(STORY, **hooks) == " cat cat"


@pytest.mark.parametrize("text", ["\ud800", "a\udc80b"])
def test_lone_surrogate_never_reaches_the_engine(llm, chat, text):
    for attempt in (llm.invoke, chat.invoke, llm.tokenize, lambda t: llm.invoke("Hi", choices=[t])):
        with pytest.raises(ModelInvalidRequestError, match=r"surrogate|unicode"):
            attempt(text)


def test_empty_text(llm, chat):
    assert chat.invoke("", min_tokens=1, max_tokens=1).usage_metadata["output_tokens"] == 1
    with pytest.raises(ModelInvalidRequestError, match="empty"):
        llm.invoke("")
