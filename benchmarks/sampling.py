"""Our cost of a step beside llama.cpp's C sampler: python -m benchmarks.sampling"""

import statistics
import time

import llama_cpp as lib
import numpy as np
from llama_cpp._internals import LlamaTokenDataArray

from langchain_localllm._engines.llama_cpp import native
from langchain_localllm._engines.llama_cpp.sampler import LlamaSampler
from langchain_localllm._engines.llama_cpp.vocabulary import LlamaVocabulary
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Request, SamplingParams, StopConditions
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.runner import Runner, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support.models import vocabulary_file

SEQUENCES, STEPS = 16, 20
CASES = {
    "greedy": SamplingParams(temperature=0),
    "top-p": SamplingParams(temperature=0.7, top_p=0.9),
    "penalty": SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1),
    "grammar": SamplingParams(temperature=0.7, top_p=0.9),
}


class Instant(Runner):
    config = SchedulerConfig(SEQUENCES, SEQUENCES, 4096, 4096)

    def __init__(self, logits):
        self.logits = logits

    def prepare(self, request):
        return LlamaSampler(request)

    def forward(self, batch):
        return [[self.logits[entry.slot]] for entry in batch]


def median_step(step, logits):
    random, times = np.random.default_rng(0), []
    for _ in range(STEPS):
        logits[:] = 3 * random.standard_normal(logits.shape, np.float32)
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ours(name, vocabulary, logits):
    scheduler = Scheduler(Instant(logits), vocabulary)
    compiler = GrammarCompiler(vocabulary)
    grammar = compiler.compile('start: /[^"]*/ "\\""') if name == "grammar" else None
    for number in range(SEQUENCES):
        stopping = StopConditions(STEPS + 1)
        scheduler.add(Request(Prompt([1000 + number] * 8), CASES[name], stopping, grammar))
    return median_step(scheduler.step, logits)


def engines(name, weights, logits):
    """As llama-server does it: under a grammar, only the token that was drawn is checked.

    That check is left out here, and so is the second draw that follows a failed one.
    """
    sampling, chain = (
        CASES[name],
        lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params()),
    )
    stages = [lib.llama_sampler_init_greedy()]
    if sampling.temperature:
        stages = [
            lib.llama_sampler_init_penalties(
                weights.n_vocab, 64, sampling.repetition_penalty, 0, 0
            ),
            lib.llama_sampler_init_top_k(sampling.top_k),
            lib.llama_sampler_init_top_p(sampling.top_p, 1),
            lib.llama_sampler_init_temp(sampling.temperature),
            lib.llama_sampler_init_dist(0),
        ]
    for stage in stages:
        lib.llama_sampler_chain_add(chain, stage)
    records = LlamaTokenDataArray(n_vocab=weights.n_vocab)

    def step():
        for row in logits:
            records.candidates_data.id[:] = records.default_candidates_data_id
            records.candidates_data.logit[:] = row
            records.candidates.size, records.candidates.sorted = len(row), False
            lib.llama_sampler_apply(chain, records.candidates)
            lib.llama_sampler_accept(chain, records.candidates.data[records.candidates.selected].id)

    return median_step(step, logits)


def main():
    native.initialize()
    weights = native.Weights(vocabulary_file("gemma-4"), {"vocab_only": True})
    vocabulary, logits = (
        LlamaVocabulary(weights),
        np.empty((SEQUENCES, weights.n_vocab), np.float32),
    )
    print("| Sampling | Ours, ms | llama.cpp's, ms | Ratio |\n|---|---|---|---|")
    for name in CASES:
        own, theirs = ours(name, vocabulary, logits), engines(name, weights, logits)
        print(f"| {name} | {1000 * own:.1f} | {1000 * theirs:.1f} | {own / theirs:.2f} |")


if __name__ == "__main__":
    main()
