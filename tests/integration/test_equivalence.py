"""Every way of asking gives the same answer, and it is the engine's own."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from tests.support.engines import (
    LLAMA_CPP,
    TRANSFORMERS,
    AsyncTokens,
    Tokens,
    assert_same_but_for_a_tie,
    info,
)
from tests.support.models import NO_TEMPLATE, SMALL, checkpoint

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, " * 9, "你好"]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is rain?"},
]


def test_llama_cpp_greedy_text_is_the_engines_own():
    from llama_cpp import Llama

    options = LLAMA_CPP.exact()
    reference = Llama(options["model"], n_ctx=512, type_k=0, type_v=0, verbose=False)
    greedy = {"temperature": 0, "max_tokens": 24, "repeat_penalty": 1.0}
    with (
        LLAMA_CPP.llm(**options, max_tokens=24) as llm,
        LLAMA_CPP.chat(**options, max_tokens=24) as chat,
    ):
        for prompt in PROMPTS[:3]:
            assert (
                llm.invoke(prompt)
                == reference.create_completion(prompt, **greedy)["choices"][0]["text"]
            )
        own, reply = reference.create_chat_completion(MESSAGES, **greedy), chat.invoke(MESSAGES)
    reference.close()
    assert reply.text == own["choices"][0]["message"]["content"]
    assert reply.usage_metadata["input_tokens"] == own["usage"]["prompt_tokens"]


@pytest.mark.parametrize("repo", [SMALL, NO_TEMPLATE])
def test_transformers_greedy_text_is_the_engines_own(repo):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(repo))
    model = AutoModelForCausalLM.from_pretrained(checkpoint(repo), dtype="float32")

    def own(inputs, **options):
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False, **options)[0]
        return tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    with TRANSFORMERS.llm(model=repo, max_tokens=16) as llm:
        # distilgpt2 has no pad token, and these prompts differ in length.
        inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
        assert llm.batch(PROMPTS) == [own(one) for one in inputs]
        assert llm.invoke(PROMPTS[2], repetition_penalty=1.5) == own(
            inputs[2], repetition_penalty=1.5
        )
    if repo == SMALL:
        inputs = tokenizer.apply_chat_template(
            MESSAGES, add_generation_prompt=True, return_tensors="pt"
        )
        with TRANSFORMERS.chat(max_tokens=16) as chat:
            assert chat.invoke(MESSAGES).text == own(inputs)
            assert chat.get_num_tokens_from_messages(MESSAGES) == inputs["input_ids"].shape[1]


async def test_every_way_of_completing_agrees(engine):
    prompt, heard, aheard = PROMPTS[0], Tokens(), AsyncTokens()
    with engine.llm(**engine.exact(), max_tokens=8) as llm:
        text = llm.invoke(prompt, {"callbacks": [heard]})
        events = [event async for event in llm.astream_events(prompt, version="v2")]
        assert text.startswith(" Paris")
        assert {
            await llm.ainvoke(prompt, {"callbacks": [aheard]}),
            "".join(llm.stream(prompt, {"callbacks": [heard]})),
            "".join([chunk async for chunk in llm.astream(prompt, {"callbacks": [aheard]})]),
            "".join(e["data"]["chunk"] for e in events if e["event"] == "on_llm_stream"),
            *llm.batch([prompt] * 2, {"callbacks": [heard]}),
            *await llm.abatch([prompt] * 2),
            *(g[0].text for g in llm.generate([prompt] * 2, callbacks=[heard]).generations),
            *(
                g[0].text
                for g in (await llm.agenerate([prompt] * 2, callbacks=[aheard])).generations
            ),
        } == {text}
    assert list(heard.by_run.values()) == [text] * 6
    assert list(aheard.by_run.values()) == [text] * 4


async def test_every_way_of_chatting_agrees(engine):
    heard, aheard = Tokens(), AsyncTokens()
    with engine.chat(**engine.exact(), max_tokens=8) as chat:
        chat.invoke(MESSAGES)  # From here on the cache is equally warm.
        first, *rest = chat.stream(MESSAGES, {"callbacks": [heard]})
        afirst, *arest = [chunk async for chunk in chat.astream(MESSAGES, {"callbacks": [aheard]})]
        *_, end = [event async for event in chat.astream_events(MESSAGES, version="v2")]
        replies = [
            chat.invoke(MESSAGES, {"callbacks": [heard]}),
            await chat.ainvoke(MESSAGES, {"callbacks": [aheard]}),
            first + rest,
            afirst + arest,
            end["data"]["output"],
            chat.stream_events(MESSAGES, version="v3").output,
            await (await chat.astream_events(MESSAGES, version="v3")),
            *chat.batch([MESSAGES] * 2),
        ]
    text, usage = replies[0].text, replies[0].usage_metadata
    assert len(rest) >= 8 and usage["output_tokens"] == 8
    for reply in replies:
        assert (reply.text, reply.usage_metadata) == (text, usage)
        assert reply.response_metadata["finish_reason"] == "length"
        assert reply.response_metadata["model_name"] == chat.model
    assert [*heard.by_run.values(), *aheard.by_run.values()] == [text] * 4


def test_batched_and_warm_runs_match_lone_and_cold_ones(engine):
    options = {**engine.exact(), "max_tokens": 12, "logprobs": 2}
    prompts = [*PROMPTS, PROMPTS[2] + "there was", PROMPTS[2] + "in a land"]
    with engine.llm(**options, prefix_cache_bytes=0) as cold, engine.llm(**options) as warm:
        alone = [info(cold, prompt) for prompt in prompts]
        batched = [g[0].generation_info for g in warm.generate(prompts).generations]
        again = [info(warm, prompt) for prompt in prompts]
    for lone, *others in zip(alone, batched, again, strict=True):
        assert lone["usage_metadata"]["input_token_details"]["cache_read"] == 0
        assert others[1]["usage_metadata"]["input_token_details"]["cache_read"] > 0
        for other in others:
            assert_same_but_for_a_tie(lone, other)


def test_second_turn_reads_only_the_new_tokens(chat, steps):
    talks = [[HumanMessage(f"Topic {n}: " + f"fact {n}. " * 20)] for n in range(3)]
    replies = [chat.invoke(talk) for talk in talks]
    for talk, reply in zip(talks, replies, strict=True):
        steps.clear()
        usage = chat.invoke([*talk, AIMessage(reply.text), "Go on."], max_tokens=1).usage_metadata
        cached = usage["input_token_details"]["cache_read"]
        assert cached >= reply.usage_metadata["input_tokens"]
        assert (
            sum(len(feed.tokens) for step in steps for feed in step)
            == usage["input_tokens"] - cached
        )
