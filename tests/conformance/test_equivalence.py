"""Every way of asking gives the same answer."""

import pytest

from tests.support.engines import AsyncTokens, Tokens, assert_same_but_for_a_tie, info

pytestmark = pytest.mark.short

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, " * 9, "你好"]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is rain?"},
]


async def test_every_way_of_completing_agrees(engine):
    prompt, heard, aheard = PROMPTS[0], Tokens(), AsyncTokens()
    with engine.llm(**engine.exact(), max_tokens=8) as llm:
        text = llm.invoke(prompt, {"callbacks": [heard]})
        events = [event async for event in llm.astream_events(prompt, version="v2")]
        assert text.startswith(" Paris" if engine.follows_instructions else " ")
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
    with engine.chat(**engine.exact(), max_tokens=8, min_tokens=8) as chat:
        for _ in range(2):  # A cache that cannot rewind takes its snapshot in the second call.
            chat.invoke(MESSAGES)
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
    assert len(rest) >= 4 and usage["output_tokens"] == 8
    for reply in replies:
        assert (reply.text, reply.usage_metadata) == (text, usage)
        assert reply.response_metadata["finish_reason"] == "length"
        assert reply.response_metadata["model_name"] == chat.model
    assert [*heard.by_run.values(), *aheard.by_run.values()] == [text] * 4


def test_batched_and_warm_runs_match_lone_and_cold_ones(engine):
    # Longer than one of vLLM's cache blocks, even less the tail that a snapshot leaves out.
    shared = "Once upon a time there lived a king. " * 17
    prompts = [*PROMPTS, shared + "He was", shared + "In a land"]
    with engine.llm(**engine.exact(), max_tokens=12, logprobs=2) as llm:
        batched = [g[0].generation_info for g in llm.generate(prompts).generations]
        alone = [info(llm, prompt) for prompt in prompts]
    cached = [
        run["usage_metadata"]["input_token_details"]["cache_read"] for run in (*batched, *alone)
    ]
    assert cached[4] < 10 and cached[-1] >= 128
    for pair in zip(alone, batched, strict=True):
        assert_same_but_for_a_tie(*pair)
