"""A script's first token, with and without the cache on disk: python -m benchmarks.restart"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.workloads import rules
from langchain_localllm import load_chat_model
from tests.support.models import SMALL, gguf


def script(model, folder, question):
    with load_chat_model(model, temperature=0, max_tokens=16, prefix_cache_dir=folder) as chat:
        start, stream = time.perf_counter(), chat.stream([rules("", "guide", 80), question])
        reply = next(stream)
        seconds = time.perf_counter() - start
        reply = sum(stream, reply)
    return seconds, reply.text, reply.usage_metadata["input_tokens"]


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
        print(f"| {engine} | {cold[2]} | {figures} | {cold[1] == warm[1]} |", flush=True)


if __name__ == "__main__":
    main()
