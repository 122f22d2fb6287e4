"""Ways to get calls from one set of weights. Each yields a function: case -> (calls, text)."""

import json
import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from jinja2.sandbox import SandboxedEnvironment

from benchmarks import llama_server
from langchain_localllm import ChatLlamaCpp, LlamaCpp
from langchain_localllm._engines.hardware import performance_cores
from tests.support.models import LARGE, checkpoint, gguf

GREEDY = {"temperature": 0, "max_tokens": 384}
# Reasoning is off on every side: on a CPU it would take hours.
NO_REASONING = {"enable_thinking": False}


def _through(chat, case):
    reply = chat.bind_tools(case.tools).invoke(case.messages)
    calls = [(call["name"], call["args"]) for call in reply.tool_calls]
    # An invalid call is still an attempt to call, which is wrong where none is wanted.
    return calls + [(call["name"], None) for call in reply.invalid_tool_calls], reply.text


@contextmanager
def ours(repo, **options):
    with ChatLlamaCpp(model=gguf(repo), reasoning=False, **GREEDY, **options) as chat:
        yield partial(_through, chat)


@contextmanager
def server(repo):
    from langchain_openai import ChatOpenAI

    flags = ["-c", "16384", "-np", "8", "--kv-unified", "-t", str(performance_cores()), "--jinja"]
    with llama_server.running(gguf(repo), flags) as url:
        options = {"api_key": "none", "model": "local", "timeout": 3600, **GREEDY}
        body = {"chat_template_kwargs": NO_REASONING}
        chat = ChatOpenAI(base_url=url, extra_body=body, **options)

        def answer(case):
            """It returns SmolLM3's calls as text. They count as if it had read them."""
            calls, text = _through(chat, case)
            return calls or _calls_in(text), text

        yield answer


@contextmanager
def alone(repo):
    """Unconstrained, under its own template or its card's prompt."""
    from transformers import AutoTokenizer

    template = AutoTokenizer.from_pretrained(checkpoint(repo)).apply_chat_template
    render = partial(template, tokenize=False, add_generation_prompt=True, **NO_REASONING)
    card = _card_prompt() if repo == LARGE else None

    def answer(case):
        if card:
            system = {"role": "system", "content": card.render(tools=json.dumps(case.tools))}
            prompt = render([system, *case.messages])
        else:
            prompt = render(case.messages, tools=case.tools)
        text = llm.invoke(prompt)
        return _calls_in(text), text

    with LlamaCpp(model=gguf(repo), skip_special_tokens=False, **GREEDY) as llm:
        yield answer


def _card_prompt():
    readme = Path(hf_hub_download(LARGE, "README.md")).read_text(encoding="utf-8")
    return SandboxedEnvironment().from_string(re.search(r'Template\("""(.*?)"""', readme, re.S)[1])


def _calls_in(text):
    """What cannot be read is no call."""
    try:
        blocks = map(json.loads, re.findall(r"<tool_call>(.*?)</tool_call>", text, re.S))
        written = [call for one in blocks for call in (one if isinstance(one, list) else [one])]
        return [(call["name"], call["arguments"]) for call in written]
    except (TypeError, KeyError, ValueError):
        return []


PEERS = {"alone": alone, "llama-server": server}
SIDES = {
    "ours": ours,
    "ours-without-review": partial(ours, review_calls=False),
    "ours-without-drafts": partial(ours, speculate=False),
    **PEERS,
}
