"""Sends hostile input through the public API, in child processes under caps: make fuzz

The only allowed outcomes are an answer and a named error. To see one finding again:
python -m tests.fuzz_inputs --first NUMBER --count 1
"""

import argparse
import faulthandler
import multiprocessing
import resource
import sys
import time
import traceback
import warnings
from collections import Counter

import psutil

from langchain_localllm._chat.formats.families import FAMILIES
from tests.support import hostile
from tests.support.calls import chat_on
from tests.support.templates import THINKER

SECONDS_FOR_ONE = 30
MEMORY = 2 << 30
REPLIES = [
    '{"a": "ab", "b": [1, {"a": null}], "name": 1.5}',
    '<call>{"name": "f", "arguments": {"a": 1}}</call>',
    "ab",
]


def serve(pipe):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    chats = [
        chat_on(THINKER, *REPLIES, tool_format=name, max_tokens=60) for name in (None, *FAMILIES)
    ]
    room = psutil.Process().memory_info().data + MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    pipe.send("ready")
    while True:
        number = pipe.recv()
        chat = chats[number // len(hostile.SENDERS) % len(chats)]
        chat.script.steps.clear(), chat.script.prompts.clear(), chat.script.replies.clear()
        chat.script.replies.append(REPLIES[number % len(REPLIES)])
        try:
            pipe.send("answered" if hostile.send(number, chat) else "refused")
        except BaseException:
            pipe.send(traceback.format_exc(limit=-4)[-1500:])


def _answers(pipe, child):
    """In the child's own time, so that a busy machine makes no finding. A deadlock takes none."""
    start = sum(child.cpu_times()[:2])
    for _ in range(10 * SECONDS_FOR_ONE):
        if pipe.poll(1):
            return True
        if sum(child.cpu_times()[:2]) - start > SECONDS_FOR_ONE:
            break
    return False


def outcomes(numbers):
    """A child that crashes or hangs is replaced."""
    context, child = multiprocessing.get_context("spawn"), None
    try:
        for number in numbers:
            if child is None or not child.is_alive():
                pipe, theirs = context.Pipe()
                child = context.Process(target=serve, args=[theirs])
                child.start(), theirs.close(), pipe.recv()
            pipe.send(number)
            try:
                if _answers(pipe, psutil.Process(child.pid)):
                    yield number, pipe.recv()
                    continue
                yield number, "It hangs."
            except EOFError:
                yield number, "It crashes."
            child.kill(), child.join()
    finally:
        if child:
            child.kill(), child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=10**9)
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    end, counts = time.monotonic() + 60 * args.minutes, Counter()
    for number, outcome in outcomes(range(args.first, args.first + args.count)):
        kind = hostile.SENDERS[number % len(hostile.SENDERS)].__name__
        if outcome not in ("answered", "refused"):
            print(f"--- {number}, {kind}: {outcome}", flush=True)
            outcome = "findings"
        counts[kind, outcome] += 1
        if time.monotonic() > end:
            break
    print(
        *(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(counts.items())),
        sep="\n",
    )
    sys.exit(any(outcome == "findings" for _, outcome in counts))


if __name__ == "__main__":
    main()
