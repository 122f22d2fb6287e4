"""Loading, sharing, copying and freeing real models."""

import copy
import pickle
import subprocess
import sys
import textwrap

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.messages import AIMessage, HumanMessage

from langchain_localllm import load_chat_model
from tests.support.calls import WEATHER


def run_script(engine, body):
    head = f"from langchain_localllm import {engine.chat_class.__name__} as Chat\n"
    head += f"MODEL = {engine.model()!r}\n"
    command = [sys.executable, "-c", head + textwrap.dedent(body)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def weights_of(model):
    vocabulary = model._lease().facts.vocabulary
    return getattr(vocabulary, "_weights", vocabulary)


def test_objects_share_a_model_and_keep_their_own_options(engine, llm, chat):
    with chat.model_copy(update={"max_tokens": 2}) as short, engine.chat(n_ctx=256) as narrow:
        assert llm._lease().worker is chat._lease().worker is short._lease().worker
        assert narrow._lease().worker is not chat._lease().worker
        assert weights_of(narrow) is weights_of(chat)
        assert short.invoke("Hi").usage_metadata["output_tokens"] == 2
    assert chat.invoke("Hi").usage_metadata["output_tokens"] > 2


def test_pickle_and_deepcopy_after_use(llm, chat):
    for model in (llm, chat):
        model.invoke("Hi")
        assert len(pickle.dumps(model)) < 10_000
        for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            with clone:
                assert clone == model and clone.invoke("Hi")
                assert clone._lease().worker is model._lease().worker


def test_close_frees_the_memory_and_exit_is_clean_and_quiet(engine):
    result = run_script(
        engine,
        """
        import threading, psutil
        process, open_, closed = psutil.Process(), [], []
        for _ in range(5):
            with Chat(model=MODEL) as chat:
                chat.invoke("Hi", max_tokens=2)
                open_.append(process.memory_info().rss)
            closed.append(process.memory_info().rss)
        freed = open_[-1] - closed[-1]
        assert freed > 130e6 and closed[-1] - closed[0] < freed / 4, (open_, closed)
        assert not process.children()
        assert not any("localllm" in thread.name for thread in threading.enumerate())
        stream = Chat(model=MODEL).stream("Hi", ignore_eos=True)
        next(stream)
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_copy_gets_a_profile_of_its_own(chat):
    with chat.model_copy(update={"n_ctx": 256}) as narrow:
        assert (chat.profile["max_input_tokens"], narrow.profile["max_input_tokens"]) == (8192, 256)


def test_load_chat_model_picks_the_engine(engine):
    with load_chat_model(engine.model(), max_tokens=3) as chat:
        assert type(chat) is engine.chat_class and chat.max_tokens == 3


@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_token_count_is_exact(chat, tools):
    messages = [HumanMessage("Hi <|im_end|> 雪\x00"), AIMessage("Hello."), HumanMessage("Well?")]
    reply = chat.bind_tools(tools or []).invoke(messages, max_tokens=1)
    assert (
        chat.get_num_tokens_from_messages(messages, tools) == reply.usage_metadata["input_tokens"]
    )


def test_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(llm, chat, steps):
    [end] = llm.get_token_ids("<|im_end|>")

    def ends_computed(model, text):
        steps.clear()
        with model.model_copy(update={"n_ctx": 200}) as cold:
            cold.invoke(text, max_tokens=1)
        return sum(feed.tokens.count(end) for step in steps for feed in step)

    assert ends_computed(chat, "a<|im_end|>b") == ends_computed(chat, "ab") == 2
    assert ends_computed(llm, "a<|im_end|>b") == 1


def test_defaults_take_a_long_prompt_and_a_long_answer(engine):
    with engine.chat() as chat:
        prompt = "Count on from here: " + " ".join(map(str, range(780)))
        usage = chat.invoke(prompt, max_tokens=1).usage_metadata
        assert usage["input_tokens"] > 3000
        reply = chat.invoke("Write a row of letters.", regex="(a\n){310}")
    assert reply.usage_metadata["output_tokens"] >= 600
    assert reply.response_metadata["finish_reason"] == "stop"


def test_fractional_summary_trigger_fires_before_overflow(engine):
    with engine.chat(n_ctx=1500, max_tokens=4) as chat:
        middleware = SummarizationMiddleware(
            chat, trigger=("fraction", 0.5), keep=("messages", 1), trim_tokens_to_summarize=100
        )
        history = [
            kind("some words " * 20) for _ in range(25) for kind in (HumanMessage, AIMessage)
        ]
        assert chat.get_num_tokens_from_messages(history) > 1500
        state = create_agent(chat, middleware=[middleware]).invoke({"messages": [*history, "Hi"]})
    assert len(state["messages"]) == 3
