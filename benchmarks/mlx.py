"""`MLXPipeline` against mlx-lm, on the same loaded weights: python -m benchmarks.mlx MODEL

Each side writes equally many greedy tokens. The sides take turns, and a first round warms them up.
"""

import argparse
import copy
import statistics
import time

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

from benchmarks.batching import PROMPTS
from langchain_localllm import MLXPipeline

SENTENCE = "The keeper rowed across the bay to fetch bread, lamp oil and the week's letters. "


class Ours:
    def __init__(self, llm):
        self._llm = llm

    def together(self, prompts, tokens):
        result = self._llm.generate(prompts, max_tokens=tokens)
        return result.llm_output["token_usage"]["completion_tokens"]

    def in_turn(self, prefix, endings, tokens):
        return sum(self.together([prefix + ending], tokens) for ending in endings)


class Theirs:
    def __init__(self, model, tokenizer):
        self._model, self._tokenizer = model, tokenizer

    def together(self, prompts, tokens):
        ids = [self._tokenizer.encode(prompt) for prompt in prompts]
        if len(ids) == 1:
            return self._alone(ids[0], tokens)
        found = mlx_lm.batch_generate(
            self._model, self._tokenizer, ids, max_tokens=tokens, return_token_ids=True
        )
        return sum(map(len, found.token_ids))

    def in_turn(self, prefix, endings, tokens):
        """Read the prefix once, and give each question a copy of its cache."""
        shared, cache = self._tokenizer.encode(prefix)[:-1], make_prompt_cache(self._model)
        for start in range(0, len(shared), 2048):
            self._model(mx.array([shared[start : start + 2048]]), cache=cache)
            mx.eval([layer.state for layer in cache])
        rests = [self._tokenizer.encode(prefix + ending)[len(shared) :] for ending in endings]
        return sum(self._alone(rest, tokens, copy.deepcopy(cache)) for rest in rests)

    def _alone(self, ids, tokens, cache=None):
        *_, last = mlx_lm.stream_generate(
            self._model, self._tokenizer, ids, max_tokens=tokens, prompt_cache=cache
        )
        return last.generation_tokens


def workloads(tokens, sentences):
    """Each takes a side and a text to begin with, which keeps earlier runs out of the cache."""
    long = SENTENCE * sentences
    return {
        "One caller": lambda side, new: side.together([new + PROMPTS[0]], tokens),
        "A batch of 16": lambda side, new: side.together([new + p for p in PROMPTS], tokens),
        "A long prompt, to the first token": lambda side, new: side.together([new + long], 1),
        "Four questions on one long prompt": lambda side, new: side.in_turn(
            new + long, PROMPTS[:4], max(1, tokens // 4)
        ),
    }


def measure(name, tokens, sentences, rounds, clock):
    """Yield each workload's title and, for each round, our seconds and mlx-lm's."""
    model, tokenizer = mlx_lm.load(name)
    tokenizer.eos_token_ids = set()
    # Drafts are off, since a model that is made to write on repeats itself and flatters them.
    options = {"temperature": 0, "ignore_eos": True, "speculate": False}
    with MLXPipeline(model=model, tokenizer=tokenizer, stop_on_repetition=False, **options) as llm:
        sides, fresh = (Ours(llm), Theirs(model, tokenizer)), 0
        for title, run in workloads(tokens, sentences).items():
            times = []
            for _ in range(rounds + 1):
                fresh, counts, seconds = fresh + 1, set(), []
                for side in sides:
                    start = clock()
                    counts.add(run(side, f"{fresh}. "))
                    mx.synchronize()
                    seconds.append(clock() - start)
                assert len(counts) == 1, f"The sides wrote {counts} tokens."
                times.append(seconds)
            yield title, times[1:]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as mlx-community/Qwen3-4B-4bit")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--sentences", type=int, default=100, help="in the long prompt")
    parser.add_argument("--rounds", type=int, default=5, help="the median is reported")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine with no GPU")
    args = parser.parse_args(arguments)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(f"{mx.device_info()['device_name']}, mlx {mx.__version__}, mlx-lm {mlx_lm.__version__}\n")
    print("| Workload | Ours | mlx-lm | Its time / ours | Range |\n|---|---|---|---|---|")
    for title, times in measure(args.model, args.tokens, args.sentences, args.rounds, clock):
        ours, theirs = (statistics.median(side) for side in zip(*times, strict=True))
        ratios = sorted(its / own for own, its in times)
        spread = f"{statistics.median(ratios):.2f} | {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"| {title} | {ours:.2f} s | {theirs:.2f} s | {spread} |", flush=True)


if __name__ == "__main__":
    main()
