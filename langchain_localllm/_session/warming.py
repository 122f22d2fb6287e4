"""Reads the start of a chat's prompts into the prefix cache before any question is asked."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_localllm._chat.formatter import Formatter, PreparedChat
from langchain_localllm._runtime.request import Lora
from langchain_localllm._runtime.scheduling.prefix_cache import common_length

from .chat import plan_reply
from .options import ChatCall, GenerationOptions
from .requests import build_request
from .streams import DeltaStream, LeasedModel

# An engine reads a prompt only for a reply, so one token is sampled and thrown away.
_READING = GenerationOptions(temperature=0, max_tokens=1)


def warm(
    lease: LeasedModel,
    formatter: Formatter,
    messages: Sequence[BaseMessage],
    options: ChatCall,
    lora: Lora | None,
) -> int:
    """Read what the prompts of any two questions have in common. Return the tokens read."""
    model, plan = lease.info, plan_reply(options)

    def chats_for(question: str) -> list[PreparedChat]:
        chat = formatter.prepare([*messages, HumanMessage(question)], plan, model)
        further = chat.review.possible_inputs() if chat.review else []
        # The reply's own prompt comes last, so that a small cache keeps that one.
        return [*(formatter.prepare(*inputs, model) for inputs in further), chat]

    read = 0
    for one, other in zip(chats_for("A"), chats_for("9"), strict=True):
        prefix = one.prompt.prefix(common_length(one.prompt.cache_keys, other.prompt.cache_keys))
        if len(prefix) > 1:
            # The grammar is compiled and cached too, but this token need not follow it.
            request = replace(
                build_request(prefix, _READING, model, lora, one.grammar), grammar=None
            )
            *_, (_, last) = DeltaStream(lease, [request], options, is_follow_up=True).read()
            read += len(prefix) - last.cached_tokens
    return read
