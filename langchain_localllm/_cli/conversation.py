"""A conversation in the terminal, and the reply to text that is piped in."""

import codecs
import locale
import re
import sys
from contextlib import closing, suppress
from typing import Any

import click
from langchain_core.exceptions import ModelError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage

from langchain_localllm._langchain.chat import LocalChatModel

_HELP = "Ctrl-C ends a reply, /clear forgets the conversation, /bye or Ctrl-D leaves."
_ENDINGS = {
    "length": "at `max_tokens` or the context's end",
    "repetition": "since it was in a loop",
}


def piped_message() -> str | None:
    """Return all of stdin as text, or None if it is a terminal."""
    if sys.stdin.isatty():
        return None
    data = sys.stdin.buffer.read()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", locale.getencoding()]:
        with suppress(UnicodeDecodeError):
            if text := data.decode(encoding).replace("\r\n", "\n").rstrip():
                return text
            raise click.UsageError("The piped text is empty. Pipe a message, or use a terminal.")
    raise click.UsageError("The piped input is not text. Save it as UTF-8.")


def answer_once(chat: LocalChatModel, system: str | None, message: str) -> None:
    _print_reply(chat, [*_opening(system), HumanMessage(message)], [])
    click.echo()


def converse(chat: LocalChatModel, system: str | None) -> None:
    history = _opening(system)
    click.echo(_HELP, err=True)
    while True:
        try:
            line = input(">>> ")
        except (EOFError, KeyboardInterrupt):
            return click.echo()
        if (command := line.strip()) in ("/bye", "/exit", "/quit"):
            return None
        if command in ("/help", "/?"):
            click.echo(_HELP, err=True)
        elif command == "/clear":
            history = _opening(system)
        elif command:
            asked, texts = [*history, HumanMessage(line)], list[str]()
            try:
                with suppress(KeyboardInterrupt):
                    _print_reply(chat, asked, texts)
                click.echo()
                history = [*asked, AIMessage("".join(texts))]
            except ModelError as error:
                click.echo(f"{error} (/clear starts anew.)", err=True)


def _opening(system: str | None) -> list[BaseMessage]:
    return [SystemMessage(system)] if system else []


def _print_reply(chat: LocalChatModel, messages: list[BaseMessage], texts: list[str]) -> None:
    """Print a reply as it streams, and add its pieces to `texts`. Reasoning goes to stderr."""
    stream: Any = chat.stream(messages)
    with closing(stream):
        for chunk in stream:
            texts.append(chunk.text)
            if thought := chunk.additional_kwargs.get("reasoning_content"):
                click.secho(_printable(thought), dim=True, nl=False, err=True)
            click.echo(_printable(chunk.text), nl=False)
            if why := _ENDINGS.get(chunk.response_metadata.get("finish_reason")):
                click.secho(f" [The reply was ended {why}.]", dim=True, nl=False, err=True)


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
