"""Whether a model with tools bound calls when it should, and talks when it should not.

python -m benchmarks.conversation
"""

import argparse

from benchmarks.conversation_cases import DESKS
from langchain_localllm import load_chat_model
from tests.support.models import NATIVE_TOOLS, gguf


def calls(reply):
    return bool(reply.tool_calls or reply.invalid_tool_calls)


def replies_at(desk, chat, **options):
    """To its talk, and to its requests."""
    bound = chat.bind_tools(desk.tools, temperature=0, max_tokens=80, **options)
    return [bound.batch(texts, {"max_concurrency": 16}) for texts in (desk.talk, desk.requests)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as Q8_0")
    parser.add_argument("--slice", choices=DESKS, default="report")
    parser.add_argument("--no-review", action="store_true", help="review_calls=False")
    parser.add_argument("--show", action="store_true", help="print every reply")
    args = parser.parse_args()
    with load_chat_model(gguf(args.repo), reasoning=False) as chat:
        for desk in DESKS[args.slice]:
            talk, requests = replies_at(desk, chat, review_calls=not args.no_review)
            for text, reply in zip(desk.talk + desk.requests, talk + requests, strict=True):
                if args.show:
                    print(
                        text,
                        "->",
                        [(c["name"], c["args"]) for c in reply.tool_calls],
                        repr(reply.text),
                    )
            in_prose = sum(bool(reply.text) and not calls(reply) for reply in talk)
            called = sum(bool(reply.tool_calls) for reply in requests)
            print(
                f"Prose: {in_prose} of {len(talk)}. Calls: {called} of {len(requests)}.", flush=True
            )


if __name__ == "__main__":
    main()
