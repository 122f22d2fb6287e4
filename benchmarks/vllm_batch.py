"""`batch` of 64 against `LLM.generate` on the very same engine, in vLLM's environment.

python -m benchmarks.vllm_batch [MODEL]
"""

import statistics
import sys
from functools import partial
from unittest.mock import patch

import tests.conftest  # noqa: F401  It keeps the engine on loopback.
from benchmarks.batching import TOPICS, seconds
from langchain_localllm import VLLM
from langchain_localllm._engines.vllm import loading
from tests.support import engines

ROUNDS = 3
OPTIONS = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}


def main(model=None):
    vllm, created = loading._import("vllm"), []
    create = vllm.LLM.__init__
    options = {"model": model} if model else engines.VLLM.load_options()
    with patch.object(
        vllm.LLM, "__init__", lambda self, **k: created.append(self) or create(self, **k)
    ):
        llm = VLLM(**options, **OPTIONS)
    bare = partial(
        created[0].generate, sampling_params=vllm.SamplingParams(**OPTIONS), use_tqdm=False
    )
    ratios = []
    for round_ in range(ROUNDS + 1):
        ours, theirs = (
            seconds(
                partial(run, [f"{side}{round_} {n}: about {TOPICS[n % 16]}," for n in range(64)])
            )
            for side, run in enumerate((llm.batch, bare))
        )
        ratios.append(ours / theirs)
        print(f"ours {ours:.2f} s, bare {theirs:.2f} s", flush=True)
    print(f"Our time / the engine's: {statistics.median(ratios[1:]):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
