"""One caller on our defaults, against the bare engine: python -m benchmarks.overhead"""

import statistics
from functools import partial

from benchmarks.batching import seconds
from langchain_localllm import HuggingFacePipeline, LlamaCpp
from langchain_localllm._engines.hardware import performance_cores
from tests.support.models import SMALL, gguf

ROUNDS = 3
WORK = {"prompt": (" and so on" * 200, 1), "generation": (" Once upon a time", 48)}


def bare_llama_cpp():
    from llama_cpp import Llama

    cores = performance_cores()
    threads = {"n_threads": cores, "n_threads_batch": cores}
    model = Llama(str(gguf(SMALL)), n_ctx=2048, flash_attn=True, verbose=False, **threads)
    endless = {model.token_eos(): -100}

    def complete(prompt, tokens):
        model.reset()
        model.create_completion(prompt, max_tokens=tokens, temperature=0, logit_bias=endless)

    return complete


def bare_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")

    def complete(prompt, tokens):
        inputs = tokenizer(prompt, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)

    return complete


def ratio(bare, llm, prompt, tokens):
    ratios = []
    for index in range(ROUNDS + 1):
        fresh = f"{index}{prompt}"  # No cache holds this.
        ours = partial(llm.invoke, fresh, max_tokens=tokens, temperature=0, ignore_eos=True)
        ratios.append(seconds(partial(bare, fresh, tokens)) / seconds(ours))
    return statistics.median(ratios[1:])


def main():
    print(f"| Engine | {' | '.join(WORK)} |\n|---|---|---|")
    sides = [
        (LlamaCpp, gguf(SMALL), bare_llama_cpp),
        (HuggingFacePipeline, SMALL, bare_transformers),
    ]
    for cls, model, load_bare in sides:
        bare = load_bare()
        with cls(model=model) as llm:
            cells = [f"{ratio(bare, llm, *work):.2f}" for work in WORK.values()]
            print(f"| {llm.provider} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
