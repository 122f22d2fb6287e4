"""What our own scheduler computes, on the real engines that batch under it."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from tests.conformance.test_concurrency import ENDLESS, OWN, WORDS
from tests.support.engines import LLAMA_CPP, TRANSFORMERS


@pytest.fixture(params=[LLAMA_CPP, TRANSFORMERS], ids=lambda engine: engine.name)
def engine(request):
    return request.param


def test_long_prompt_is_read_while_a_stream_flows(llm, steps):
    stream = llm.stream("Hi", **ENDLESS)
    next(stream)
    llm.invoke("A long prompt. " * 150, max_tokens=1)
    stream.close()
    reading = [step for step in steps[1:] if any(len(entry.tokens) > 1 for entry in step)]
    assert len(reading) >= 4 and all(len(step) == 2 for step in reading)


def test_requests_that_together_exceed_the_cache_all_finish(engine):
    prompts = [f"The word is {word}.\n" * 16 + "The word is" for word in WORDS[:4]]
    with engine.llm(n_ctx=128, prefix_cache_bytes=0, max_tokens=6) as llm:
        assert llm.batch(prompts) == OWN[:4]


def test_second_turn_reads_only_the_new_tokens(chat, steps):
    talks = [[HumanMessage(f"Topic {n}: " + f"fact {n}. " * 20)] for n in range(3)]
    replies = [chat.invoke(talk) for talk in talks]
    for talk, reply in zip(talks, replies, strict=True):
        steps.clear()
        usage = chat.invoke([*talk, AIMessage(reply.text), "Go on."], max_tokens=1).usage_metadata
        cached = usage["input_token_details"]["cache_read"]
        assert cached >= reply.usage_metadata["input_tokens"]
        assert (
            sum(len(entry.tokens) for step in steps for entry in step)
            == usage["input_tokens"] - cached
        )


def test_weights_are_shared_though_context_options_differ(engine, chat):
    def weights_of(model):
        vocabulary = model._session.lease().info.vocabulary
        return getattr(vocabulary, "_weights", vocabulary)

    with engine.chat(n_ctx=256) as narrow:
        assert narrow._session.lease().worker is not chat._session.lease().worker
        assert weights_of(narrow) is weights_of(chat)
