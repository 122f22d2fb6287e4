"""A conversation in the terminal."""

import re
from contextlib import closing, suppress
from typing import Any

import click
from langchain_core.exceptions import ModelError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from langchain_localllm._langchain.chat import LocalChatModel


def converse(chat: LocalChatModel, system: str | None) -> None:
    opening: list[BaseMessage] = [SystemMessage(system)] if system else []
    history = opening
    click.echo("Ctrl-C ends a reply, /clear forgets the conversation, Ctrl-D leaves.", err=True)
    while True:
        try:
            line = input(">>> ")
        except (EOFError, KeyboardInterrupt):
            return click.echo()
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            asked = [*history, HumanMessage(line)]
            try:
                history = [*asked, AIMessage(_reply(chat, asked))]
            except ModelError as error:
                click.echo(f"{error} (/clear starts anew.)", err=True)


def _reply(chat: LocalChatModel, messages: list[BaseMessage]) -> str:
    """Print a reply as it streams, and return its text. Ctrl-C ends it early."""
    text = ""
    stream: Any = chat.stream(messages)
    with suppress(KeyboardInterrupt), closing(stream):
        for chunk in stream:
            text += chunk.text
            if thought := chunk.additional_kwargs.get("reasoning_content"):
                click.secho(_printable(thought), dim=True, nl=False, err=True)
            click.echo(_printable(chunk.text), nl=False)
    click.echo()
    return text


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
