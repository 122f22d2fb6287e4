"""Records of what the runtime did to a reply. The parser and the review add their own."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_localllm._runtime.request import Delta, SampledToken
from langchain_localllm._runtime.vocabulary import Vocabulary

_TOKENS_AHEAD = 32


def runtime_interventions(
    choices: Sequence[SampledToken], last: Delta, vocabulary: Vocabulary
) -> Iterator[dict[str, Any]]:
    """Yield the `steered`, `closed_reasoning` and `stopped_loop` records of a finished reply."""
    for at, choice in enumerate(choices):
        if choice.forbidden is None:
            continue
        ahead = b"".join(vocabulary.pieces[c.token] for c in choices[at : at + _TOKENS_AHEAD])
        # The same text in other tokens, or with other white space, does not count as steering.
        if not _unspaced(ahead).startswith(_unspaced(vocabulary.pieces[choice.forbidden])):
            preferred, written = map(vocabulary.spell, (choice.forbidden, choice.token))
            yield {"kind": "steered", "position": at, "preferred": preferred, "written": written}
    if last.reasoning_closed_at is not None:
        yield {"kind": "closed_reasoning", "position": last.reasoning_closed_at}
    if last.finish == "repetition":
        yield {"kind": "stopped_loop", "position": len(choices), "repeated": last.loop}


def _unspaced(data: bytes) -> bytes:
    return b"".join(data.split())
