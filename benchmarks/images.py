"""Questions about a picture, on ours and on llama-server: python -m benchmarks.images"""

import argparse
import statistics
from contextlib import ExitStack

from langchain_core.messages import convert_to_messages

from benchmarks import sides
from benchmarks.isolation import isolated
from tests.support import pictures

QUESTIONS = (
    *("Which word is written here?", "What colour is the text?", "Describe the background."),
    *("How many letters are there?", "Is this a photograph?", "What might this sign be for?"),
    *("Describe the style of the letters.", "Where in the picture is the text?"),
)
REPLY = 16


def _talks(word):
    picture = pictures.word(word)
    return [convert_to_messages([pictures.about(question, picture)]) for question in QUESTIONS]


def first_answer(side, word):
    return [side.ask(_talks(word)[0], REPLY)]


def eight_questions(side, word):
    return side.ask_all(_talks(word.title()), REPLY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(pictures.WORDS) + 1))
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto")
    args = parser.parse_args()
    model = pictures.with_projector(pictures.one_tile(), "q8_0")
    projector = ["--mmproj", str(model.with_name("mmproj.gguf"))]
    settings = {name: sides.SERVER_FLAGS[name] for name in ("1 slot", "plain", "16 slots")}
    with ExitStack() as stack:
        ours = stack.enter_context(isolated(sides.ours, model, args.device))
        servers = {
            name: stack.enter_context(isolated(sides.server, model, args.device, projector + flags))
            for name, flags in settings.items()
        }
        for workload in (first_answer, eight_questions):
            ratios, same, tried = [], [], servers
            for word in pictures.WORDS[: args.rounds]:
                seconds, texts = ours(workload, word)
                results = {name: server(workload, word) for name, server in tried.items()}
                print(workload.__name__, f"{seconds:.1f}", {n: r[0] for n, r in results.items()})
                best = min(results, key=lambda name: results[name][0] or float("inf"))
                tried = {best: servers[best]}
                ratios.append(results[best][0] / seconds)
                same += [
                    a.strip() == b.strip() for a, b in zip(texts, results[best][1], strict=True)
                ]
            print(
                f"| {workload.__name__} | {best} | {statistics.median(ratios):.2f} "
                f"({min(ratios):.2f} to {max(ratios):.2f}) | {sum(same)} of {len(same)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
