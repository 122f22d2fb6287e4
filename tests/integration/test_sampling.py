"""Each sampling option has its effect on the real engine."""

import math

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from tests.support.engines import Tokens, info

STORY = "My favourite thing is"
LOOP = "Sam, Tom, Sam, Tom, Sam, Tom, Sam, Tom,"
WILD = {"temperature": 5, "top_k": 0, "top_p": 1, "seed": 1, "max_tokens": 4}


def tokens_of(result):
    return [entry["token"] for entry in result["logprobs"]["content"]]


def test_option_works_in_the_constructor_in_bind_and_in_a_call(engine, chat):
    banned = chat.get_token_ids("Hello")[0]
    options = {
        "temperature": 1.2, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "typical_p": 0.95, "seed": 3,
        "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1,
        "logit_bias": {banned: -100}, "logprobs": 1, "n": 1, "max_tokens": 6, "min_tokens": 2,
        "stop": ["zzz"], "stop_token_ids": [7], "ignore_eos": True,
    }  # fmt: skip
    greedy = chat.invoke("Hi", max_tokens=6)
    with engine.chat(**options) as configured:
        replies = [
            configured.invoke("Hi"),
            chat.bind(**options).invoke("Hi"),
            chat.invoke("Hi", **options),
        ]
    assert len({tuple(tokens_of(reply.response_metadata)) for reply in replies}) == 1
    assert greedy.text.startswith("Hello") and not replies[0].text.startswith("Hello")


def test_seed_repeats_and_other_seeds_differ(llm):
    llm.invoke(STORY, max_tokens=1)
    texts = [llm.invoke(STORY, **{**WILD, "seed": seed}) for seed in (1, 1, 2**40, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-4}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}]
)
def test_narrowest_setting_is_greedy(llm, narrow):
    greedy = llm.invoke(STORY, max_tokens=4)
    assert llm.invoke(STORY, **WILD) != greedy
    assert llm.invoke(STORY, **{**WILD, **narrow}) == greedy


def test_narrowest_typical_p_leaves_one_token(llm):
    llm.invoke(STORY, max_tokens=1)

    def variety(**options):
        return len(
            {
                llm.invoke(STORY, **{**WILD, "temperature": 1, "seed": s, **options})
                for s in range(3)
            }
        )

    assert (variety(), variety(typical_p=1e-9)) == (3, 1)


def test_draws_follow_the_models_probabilities(llm):
    result = llm.generate(
        [STORY], n=150, max_tokens=1, temperature=0.5, top_k=2, top_p=1, seed=0, logprobs=2
    )
    entries = [
        generation.generation_info["logprobs"]["content"][0] for generation in result.generations[0]
    ]
    best, second = entries[-1]["top_logprobs"]
    share = 1 / (1 + math.exp((second["logprob"] - best["logprob"]) / 0.5))
    assert {entry["token"] for entry in entries} == {best["token"], second["token"]}
    assert sum(entry["token"] == best["token"] for entry in entries) / 150 == pytest.approx(
        share, abs=0.13
    )


@pytest.mark.parametrize(
    ("penalty", "sees_prompt"),
    [
        ({"repetition_penalty": 50}, True),
        ({"presence_penalty": 50}, False),
        ({"frequency_penalty": 50}, False),
    ],
)
def test_penalties_and_their_window(llm, penalty, sees_prompt):
    def tokens(**options):
        return tokens_of(info(llm, LOOP, max_tokens=6, logprobs=0, **options))

    assert tokens() == tokens(**penalty, last_n_tokens=1) == [" Sam", ",", " Tom", ",", " Sam", ","]
    penalised = tokens(**penalty)
    assert len(set(penalised)) == 6
    assert (" Sam" not in penalised) == sees_prompt


def test_logit_bias_and_characters_split_over_tokens(llm):
    [cat] = llm.get_token_ids(" cat")
    assert llm.invoke(STORY, logit_bias={str(cat): 100}, max_tokens=2) == " cat cat"
    text = "雪🙂鱻"
    assert len(llm.get_token_ids(text)) > len(text)
    assert [chunk for chunk in llm.stream(STORY, choices=[text]) if chunk] == list(text)


def test_logprobs_are_the_models_own(llm):
    plain, biased = (
        info(
            llm, "The capital of France is", max_tokens=1, logprobs=True, top_logprobs=3, **options
        )["logprobs"]["content"][0]
        for options in ({}, {"logit_bias": {500: 100}})
    )
    scores = [entry["logprob"] for entry in plain["top_logprobs"]]
    assert plain["token"] == " Paris" and plain["logprob"] == scores[0] == max(scores)
    assert 0.2 < sum(map(math.exp, scores)) <= 1
    assert biased["logprob"] < -5 and biased["top_logprobs"][0]["token"] == " Paris"


def test_n_generations_also_under_a_streaming_handler(llm, chat):
    result = llm.generate([STORY, LOOP], n=3, **WILD)
    assert [len({g.text for g in generations}) for generations in result.generations] == [3, 3]
    read = llm.get_num_tokens(STORY) + llm.get_num_tokens(LOOP)
    assert result.llm_output["token_usage"] == {
        "prompt_tokens": read,
        "completion_tokens": 24,
        "total_tokens": read + 24,
    }
    streaming = chat.model_copy(update={"streaming": True})
    [generations] = streaming.generate_prompt(
        [chat._convert_input("Hi")], n=3, callbacks=[Tokens()], **WILD
    ).generations
    assert len({generation.text for generation in generations}) == 3
    for model in (llm, chat):
        with pytest.raises(ModelInvalidRequestError, match="generate"):
            list(model.stream("Hi", n=2))


def test_end_token_min_tokens_and_ignore_eos(chat):
    ended = chat.invoke("Hi there", max_tokens=40)
    count = ended.usage_metadata["output_tokens"]
    assert ended.response_metadata["finish_reason"] == "stop" and count < 20
    assert "<|im_end|>" not in ended.text and "Hi there" not in ended.text
    for option in ({"min_tokens": count + 3}, {"ignore_eos": True}):
        longer = chat.invoke("Hi there", max_tokens=count + 3, **option)
        assert longer.usage_metadata["output_tokens"] == count + 3
        assert longer.response_metadata["finish_reason"] == "length"


def test_stop_string_and_stop_token(llm):
    prompt = "1, 2, 3, 4,"
    assert llm.invoke(prompt).startswith(" 5, 6, 7, 8")
    assert "".join(llm.stream(prompt, stop=[", 7, 8"])) == " 5, 6"
    stopped = info(llm, prompt, stop=[", 7, 8"])
    assert (stopped["text"], stopped["finish_reason"]) == (" 5, 6", "stop")
    assert llm.invoke(prompt, stop_token_ids=llm.get_token_ids("6")) == " 5, "


def test_prompt_is_echoed_only_when_asked(llm):
    plain = llm.invoke(LOOP, max_tokens=2)
    assert plain == " Sam,"
    assert (
        llm.invoke(LOOP, max_tokens=2, echo=True)
        == "".join(llm.stream(LOOP, max_tokens=2, echo=True))
        == LOOP + plain
    )
