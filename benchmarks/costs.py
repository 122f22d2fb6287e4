"""What the package costs beside its engine, and its callers beside each other.

python -m benchmarks.costs
"""

import compileall
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from benchmarks.batching import TOPICS, seconds
from langchain_localllm import load_chat_model
from tests.support.models import MEDIUM, SMALL, checkpoint, gguf
from tests.support.processes import ROOT, assert_runs

ENDLESS = {"ignore_eos": True, "temperature": 0}
CACHE_BYTES = 64 << 20


def import_time():
    # pip compiles what it installs, but not an editable checkout.
    compileall.compile_dir(ROOT / "langchain_localllm", quiet=1)
    script = """
        import time
        from langchain_core.language_models import BaseChatModel, BaseLLM
        start = time.perf_counter()
        from langchain_localllm import ChatLlamaCpp
        print(time.perf_counter() - start)
    """
    return f"{statistics.median(float(assert_runs(script).stdout) for _ in range(5)) * 1000:.0f} ms"


def peak_memory(bare, ours):
    """Both import LangChain and fill most of a context of 2,048 tokens."""
    start = "from langchain_core.language_models import BaseChatModel; text = ' word' * 1900"
    end = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    theirs, mine = (int(assert_runs(start, code, end).stdout) << 10 for code in (bare, ours))
    return f"{mine / 1e6:.0f} MB against {theirs / 1e6:.0f}: {(mine - CACHE_BYTES) / theirs:.2f}"


def memory_of(engine, model):
    bare = {
        "llamacpp": f"""
            from llama_cpp import Llama
            Llama({model!r}, n_ctx=2048, flash_attn=True, verbose=False)(text, max_tokens=8)
        """,
        "transformers": f"""
            from transformers import pipeline
            pipeline("text-generation", {model!r}, dtype="float32")(text, max_new_tokens=8)
        """,
    }
    ours = f"""
        from langchain_localllm import load_chat_model
        chat = load_chat_model({model!r}, n_ctx=2048, prefix_cache_bytes={CACHE_BYTES})
        chat.invoke(text, max_tokens=8)
    """
    return peak_memory(bare[engine], ours)


def longest_pause(chat):
    stream, arrivals = chat.stream("Tell me a story.", **ENDLESS), []
    next(stream)
    with ThreadPoolExecutor() as pool:
        arrivals.append(time.perf_counter())
        reading = pool.submit(seconds, partial(chat.invoke, " word" * 2000, max_tokens=1))
        while not reading.done():
            next(stream)
            arrivals.append(time.perf_counter())
    stream.close()
    return f"{max(b - a for a, b in pairwise(arrivals)) / reading.result():.3f}"


def writing_speed(chat, prompt, **options):
    reply = chat.invoke(prompt, max_tokens=48, **ENDLESS, **options)
    return reply.response_metadata["timings"]["tokens_per_second"]


def draft_cost(chat):
    def ratio(topic):
        speed = partial(writing_speed, chat, f"Write a story about {topic}.")
        return speed(speculate=False) / speed()

    return f"{statistics.median(map(ratio, TOPICS[:5])):.2f}"


def idle_cost(chat, without_cache):
    """A new conversation lies behind the idle ones in llama.cpp's cache."""
    for topic in TOPICS[:6]:
        chat.invoke(f"{topic} " * 500, max_tokens=1)
    prompts = [f"Explain {topic}." for topic in TOPICS[:5]]
    ratios = (writing_speed(without_cache, p) / writing_speed(chat, p) for p in prompts)
    return f"{statistics.median(ratios):.2f}"


def main():
    print(f"Import: {import_time()}", flush=True)
    for model in (str(gguf(MEDIUM)), str(checkpoint(SMALL))):
        with (
            load_chat_model(model) as chat,
            chat.model_copy(update={"prefix_cache_bytes": 0}) as bare,
        ):
            measures = {
                "peak memory, less the cache budget": partial(memory_of, chat.provider, model),
                "time with drafts / without, on new text": partial(draft_cost, chat),
                "longest pause / time to read 2,000 tokens": partial(longest_pause, chat),
                "time beside idle conversations / alone": partial(idle_cost, chat, bare),
            }
            for name, measure in measures.items():
                print(f"{chat.provider}, {name}: {measure()}", flush=True)


if __name__ == "__main__":
    main()
