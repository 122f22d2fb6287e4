"""Loading, sharing, copying and freeing real models."""

import copy
import pickle
import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError
from langchain_core.messages import AIMessage, HumanMessage

from langchain_localllm import load_chat_model
from tests.support.calls import WEATHER
from tests.support.models import NO_TEMPLATE, checkpoint
from tests.support.processes import run_python


def run_script(engine, body):
    head = f"from langchain_localllm import {engine.chat_class.__name__} as Chat\n"
    head += f"OPTIONS = { {**engine.load_options(), **engine.chat_options}!r}\n"
    return run_python(head, body, timeout=600)


def test_objects_share_a_model_and_keep_their_own_options(llm, chat):
    with chat.model_copy(update={"max_tokens": 2}) as short:
        assert (
            llm._session.lease().worker
            is chat._session.lease().worker
            is short._session.lease().worker
        )
        assert short.invoke("Hi").usage_metadata["output_tokens"] == 2
    assert chat.invoke("Hi").usage_metadata["output_tokens"] > 2


@pytest.mark.short
def test_pickle_and_deepcopy_after_use(llm, chat):
    for model in (llm, chat):
        model.invoke("Hi")
        assert len(pickle.dumps(model)) < 10_000
        for clone in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
            with clone:
                assert clone == model and clone.invoke("Hi")
                assert clone._session.lease().worker is model._session.lease().worker


@pytest.mark.slow_on("ctransformers")
@pytest.mark.trained
def test_close_frees_the_memory_and_exit_is_clean_and_quiet(engine):
    result = run_script(
        engine,
        """
        import threading, psutil
        process, open_, closed = psutil.Process(), [], []
        for _ in range(5):
            with Chat(**OPTIONS) as chat:
                chat.invoke("Hi", max_tokens=2)
                open_.append(process.memory_info().rss)
            closed.append(process.memory_info().rss)
        freed = open_[-1] - closed[-1]
        assert freed > 130e6 and closed[-1] - closed[0] < freed / 4, (open_, closed)
        assert not process.children()
        assert not any("localllm" in thread.name for thread in threading.enumerate())
        stream = Chat(**OPTIONS).stream("Hi", ignore_eos=True)
        next(stream)
        """,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    if engine.name == "vllm":  # torch itself warns about the CPU build, which lacks Triton.
        assert not re.search("INFO|WARNING|Traceback|%", result.stdout + result.stderr)
    else:
        assert result.stderr == ""


def test_copy_gets_a_profile_of_its_own(engine, chat):
    with chat.model_copy(update={"n_ctx": 256}) as narrow:
        assert (chat.profile["max_input_tokens"], narrow.profile["max_input_tokens"]) == (
            engine.trained_context,
            256,
        )


def test_missing_model(engine, tmp_path):
    with pytest.raises(ModelNotFoundError, match="Give the path"):
        engine.chat(model=tmp_path / "nothing")


@pytest.mark.short
def test_tokenize_and_detokenize(llm, chat):
    text = " Snow, 雪🙂\x00 and <|endoftext|>\n" + "a" * 700
    for model in (llm, chat):
        assert model.detokenize(model.tokenize(text)) == text
        assert len(model.tokenize("<|endoftext|>")) == 1
        with pytest.raises(ModelInvalidRequestError, match="no token -1"):
            model.detokenize([-1])


@pytest.mark.trained
def test_load_chat_model_picks_the_engine(engine):
    engine.hold()
    with load_chat_model(**engine.load_options(), **engine.chat_options, max_tokens=3) as chat:
        assert type(chat) is engine.chat_class and chat.max_tokens == 3


@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_token_count_is_exact(chat, tools):
    messages = [HumanMessage("Hi <|im_end|> 雪\x00"), AIMessage("Hello."), HumanMessage("Well?")]
    reply = chat.bind_tools(tools or []).invoke(messages, max_tokens=1)
    assert (
        chat.get_num_tokens_from_messages(messages, tools) == reply.usage_metadata["input_tokens"]
    )


@pytest.mark.short
def test_control_token_is_text_in_a_message_and_a_token_in_a_raw_prompt(llm, chat, batches):
    [marker] = llm.tokenize("<|endoftext|>")
    for model, expected in ((chat, 0), (llm, 1)):
        model.invoke("a<|endoftext|>b", max_tokens=1)
        [request] = batches[-1]
        assert request.prompt.tokens.count(marker) == expected


@pytest.mark.slow_on("transformers", "ctransformers")
def test_defaults_take_a_long_prompt_and_a_long_answer(engine):
    length = min(3000, engine.trained_context - 100)
    with engine.chat() as chat:
        assert chat.invoke(" word" * length, max_tokens=1).usage_metadata["input_tokens"] > length
        reply = chat.invoke("Write a row of letters.", regex="(a\n){310}")
    assert reply.usage_metadata["output_tokens"] >= 600
    assert reply.response_metadata["finish_reason"] == "stop"


def test_fractional_summary_trigger_fires_before_overflow(engine):
    with engine.chat(n_ctx=1000, max_tokens=4) as chat:
        middleware = SummarizationMiddleware(
            chat, trigger=("fraction", 0.5), keep=("messages", 1), trim_tokens_to_summarize=100
        )
        history = [
            kind("some words " * 20) for _ in range(25) for kind in (HumanMessage, AIMessage)
        ]
        assert chat.get_num_tokens_from_messages(history) > 1000
        state = create_agent(chat, middleware=[middleware]).invoke({"messages": [*history, "Hi"]})
    assert len(state["messages"]) == 3


def test_call_that_names_another_model_is_answered_by_it(engine):
    options = {"max_tokens": 6, "ignore_eos": True}
    with engine.llm(**options) as llm:
        own = llm.invoke("Once upon")
        if engine.name in ("vllm", "aphrodite"):
            with pytest.raises(ModelInvalidRequestError, match="one model in a process"):
                llm.invoke("Once upon", model=checkpoint(NO_TEMPLATE))
            return
        other = engine.other_model()
        with engine.llm(model=other, **options) as direct:
            assert llm.invoke("Once upon", model=other) == direct.invoke("Once upon") != own
        assert llm.invoke("Once upon") == own
