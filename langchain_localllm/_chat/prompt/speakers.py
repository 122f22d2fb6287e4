"""Writes messages' names into their text, for templates that do not show them."""

from collections.abc import Sequence
from dataclasses import replace

from ..turns import Turn, join


def names_before_text(turns: Sequence[Turn]) -> list[Turn]:
    """Open each named user or system turn with its name, as in a transcript."""
    return [
        replace(turn, text=f"{turn.name}: {turn.text}", name="")
        if turn.name and turn.role in ("user", "system")
        else turn
        for turn in turns
    ]


def names_before_replies(turns: Sequence[Turn]) -> list[Turn]:
    """Append the names of the assistant turns' authors to the user turn before them.

    A model would copy a name from inside its own turns into its reply. If all of them have one
    name, as an agent gives its own, the role already says who wrote them and nothing is added.
    """
    if len({turn.name for turn in turns if turn.role == "assistant"}) < 2:
        return list(turns)
    result: list[Turn] = []
    authors: dict[int, list[str]] = {}  # by the index of the user's turn
    for turn in turns:
        if turn.role == "assistant" and turn.name and not authors:
            authors[len(result)] = []
            result.append(Turn("user"))
        if turn.role == "user":
            authors[len(result)] = []
        elif turn.role == "assistant" and authors:
            authors[next(reversed(authors))].append(turn.name)
        result.append(turn)
    for at, names in authors.items():
        if any(names):
            result[at] = replace(result[at], text=join(result[at].text, _attribution(names)))
    return result


def _attribution(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return f"(Answered by {names[0]}.)"
    return f"(Answered in turn by {', '.join(name or 'assistant' for name in names)}.)"
