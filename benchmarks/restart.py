"""A script's first token, with and without the cache on disk: python -m benchmarks.restart"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.workloads import rules
from langchain_localllm import load_chat_model
from tests.support.models import SMALL, gguf


def script(model, folder, question):
    options = {"temperature": 0, "max_tokens": 16, "top_logprobs": 2, "logprobs": True}
    with load_chat_model(model, prefix_cache_dir=folder, **options) as chat:
        start, stream = time.perf_counter(), chat.stream([rules("", "guide", 86), question])
        reply = next(stream)
        seconds = time.perf_counter() - start
        reply = sum(stream, reply)
    tokens = reply.response_metadata["logprobs"]["content"]
    return seconds, tokens, reply.usage_metadata["input_tokens"]


def agreement(cold, warm):
    """Where the texts part, the gap between the two best tokens shows whether rounding did it."""
    for at, (one, other) in enumerate(zip(cold, warm, strict=False)):
        if one["token"] != other["token"]:
            best, second = (choice["logprob"] for choice in one["top_logprobs"])
            return f"to token {at}, where the best two were {best - second:.2f} apart"
    return "yes"


def in_a_new_process(*arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(script, *arguments).result()


def main():
    print("| Engine | Tokens | Without, s | With, s | Ratio | Same text |\n" + "|---" * 6 + "|")
    for engine, model in (("llama.cpp", gguf(SMALL)), ("transformers", SMALL)):
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process(model, folder, "Tell me about tides.")
            cold, warm = (
                in_a_new_process(model, f, "Why is ice slippery?") for f in (None, folder)
            )
        figures = f"{cold[0]:.1f} | {warm[0]:.2f} | {cold[0] / warm[0]:.0f}"
        print(f"| {engine} | {cold[2]} | {figures} | {agreement(cold[1], warm[1])} |", flush=True)


if __name__ == "__main__":
    main()
