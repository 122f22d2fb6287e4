"""Times and scores an agent's whole conversations, on ours and on llama-server.

python -m benchmarks.multi_turn
"""

import argparse
import json
import os
import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from langchain_core.messages import AIMessage, HumanMessage
from openai import InternalServerError

from benchmarks import prompts, report, sides
from benchmarks.isolation import isolated, text_of
from benchmarks.multi_turn_cases import load_conversations
from benchmarks.rounds import agree, in_turn
from benchmarks.turns import play
from tests.support.models import NATIVE_TOOLS, gguf

OURS = "ours"
SETTINGS = ["pooled drafts", "pooled drafts, no flash attention"]
TRIAL_CONVERSATIONS = 2
"""After these, the server goes on with its fastest setting only."""
REPLY_TOKENS = 200
SERVER_CONTEXT = 16384


@dataclass
class Tally:
    seconds: float = 0
    reading_seconds: float = 0
    """The part of `seconds` that went into the first read of each tool set."""
    turns: int = 0
    right_turns: int = 0
    replies: int = 0
    characters: int = 0


class Player:
    """One side in one round. Only its model calls are timed, not the simulators."""

    def __init__(self, name, side, transcript):
        self.name, self.side, self.transcript, self.tally = name, side, transcript, Tally()

    def read_tools(self, conversation):
        """Time the conversation's first prompt, which its first turn then finds in the cache."""
        request, tools = HumanMessage(conversation.turns[0].request), conversation.tools
        seconds = self.side.run(timed_read, [request], tools)
        self.tally.seconds += seconds
        self.tally.reading_seconds += seconds
        print(f"{len(tools)} tools, {self.name}: {seconds:.1f} s", flush=True)

    def converse(self, conversation):
        before = self.tally.seconds
        verdicts = play(conversation, lambda messages: self._respond(conversation, messages))
        self.tally.turns += len(verdicts)
        self.tally.right_turns += sum(verdicts)
        outcome = f"{self.tally.seconds - before:.1f} s, {sum(verdicts)} of {len(verdicts)} right"
        print(f"{conversation.id}, {self.name}: {outcome}", flush=True)

    def _respond(self, conversation, messages):
        seconds, reply = self.side.run(timed_reply, messages, conversation.tools)
        self.tally.seconds += seconds
        self.tally.replies += 1
        self.tally.characters += len(text_of(reply))
        row = {
            "side": self.name,
            "id": conversation.id,
            "seconds": round(seconds, 2),
            "text": text_of(reply),
            "usage": reply.usage_metadata,
            "metadata": reply.response_metadata,
        }
        print(json.dumps(row, default=str), file=self.transcript, flush=True)
        return reply


def timed_read(side, messages, tools):
    start = time.perf_counter()
    side.read(messages, tools)
    return time.perf_counter() - start


def timed_reply(side, messages, tools):
    start = time.perf_counter()
    try:
        reply = side.call(messages, tools, REPLY_TOKENS)
    except InternalServerError as error:  # llama-server's answer to a call that it cannot parse.
        print(f"Counted as an empty reply: {error}", flush=True)
        reply = AIMessage("")
    return time.perf_counter() - start, reply


def begin_round(side, fresh):
    side.begin_round(fresh)
    side.ask([HumanMessage("Hello")], 1)


def play_round(number, conversations, settings, args, transcript):
    """Return the server's fastest setting, its tally, and ours.

    Every round has the same prompts, so every round starts new processes.
    """
    model = args.gguf or gguf(NATIVE_TOOLS)
    with ExitStack() as stack:

        def player(name, side, *options):
            opened = stack.enter_context(isolated(side, model, args.device, *options))
            opened.run(begin_round, f"round {number}")
            return Player(name, opened, transcript)

        ours = player(OURS, sides.ours)
        servers = [player(s, sides.server, sides.SERVER_FLAGS[s], SERVER_CONTEXT) for s in settings]
        tools = None
        for index, conversation in enumerate(conversations, 1):
            for one in in_turn([ours, *servers], number + index):
                if conversation.tools != tools:
                    one.read_tools(conversation)
                one.converse(conversation)
            tools = conversation.tools
            if index in (TRIAL_CONVERSATIONS, len(conversations)):
                servers = [min(servers, key=lambda p: p.tally.seconds - p.tally.reading_seconds)]
    return servers[0].name, servers[0].tally, ours.tally


def median_tally(tallies):
    medians = (statistics.median_low(getattr(t, f.name) for t in tallies) for f in fields(Tally))
    return asdict(Tally(*(round(median, 1) for median in medians)))


def compare(prompt_set, args, transcript):
    conversations = load_conversations(prompt_set, args.conversations)
    settings, theirs, ours, ratios = args.settings, [], [], []
    while len(ratios) < args.rounds and not agree(ratios):
        setting, their_tally, our_tally = play_round(
            len(ratios), conversations, settings, args, transcript
        )
        settings = [setting]
        theirs.append(their_tally)
        ours.append(our_tally)
        ratios.append(round(their_tally.seconds / our_tally.seconds, 3))
        row = {
            "peer": "llama-server",
            "setting": setting,
            "conversations": len(conversations),
            "ratios": ratios,
            "theirs": median_tally(theirs),
            "ours": median_tally(ours),
        }
        report.add(args.out, "conversations", [row], prompt_set, args.gguf or gguf(NATIVE_TOOLS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, help=f"default: {NATIVE_TOOLS}")
    parser.add_argument(
        "--device", choices=["auto", "cpu"], default="auto", help="auto takes a GPU"
    )
    parser.add_argument("--conversations", type=int, default=6, help="up to 100; default: 6")
    parser.add_argument("--prompts", nargs="+", choices=prompts.NAMES, default=["first"])
    parser.add_argument("--rounds", type=int, default=1, help="at most; default: 1")
    parser.add_argument("--settings", nargs="+", choices=sides.SERVER_FLAGS, default=SETTINGS)
    parser.add_argument("--transcript", type=Path, default=os.devnull, help="takes every reply")
    parser.add_argument("--out", type=Path, default=report.DOCS, help="for speed.json")
    args = parser.parse_args()
    with args.transcript.open("a", encoding="utf-8") as transcript:
        for prompt_set in args.prompts:
            compare(prompt_set, args, transcript)
    report.finish(args.out)


if __name__ == "__main__":
    main()
