"""A Runner over `model.generate`, for encoder-decoders and models that cannot be run step by step.

`generate` runs on a thread of its own, in lockstep with the worker: it hands over each position's
logits, and waits to be told the token. Sampling, grammars and stops are thus the usual ones.
"""

import gc
import math
import sys
import threading
from collections.abc import Sequence
from queue import SimpleQueue

import torch

from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import BatchEntry, Rows, Runner, SchedulerConfig
from langchain_localllm._runtime.worker import THREAD_NAME

from . import generation_config, placement
from .sampler import TorchSampler
from .weights import Weights


class _GenerationStopped(Exception):
    pass


class _GenerateThread:
    def __init__(self, weights: Weights, prompt: Sequence[int], max_tokens: int) -> None:
        self._tokens: SimpleQueue[int | None] = SimpleQueue()
        self._results: SimpleQueue[torch.Tensor | Exception] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=[weights, prompt, max_tokens], name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    def logits(self) -> torch.Tensor:
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result

    def logits_after(self, token: int) -> torch.Tensor:
        self._tokens.put(token)
        return self.logits()

    def end(self) -> None:
        self._tokens.put(None)
        self._thread.join()

    def _run(self, weights: Weights, prompt: Sequence[int], max_tokens: int) -> None:
        try:
            ids = torch.tensor([prompt], device=weights.device)
            weights.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[self._exchange_logits],
                max_new_tokens=max_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                repetition_penalty=1.0,
                eos_token_id=None,
                **dict.fromkeys(
                    generation_config.REFUSED.keys() - {"num_beams", "num_return_sequences"}
                ),
            )
            raise RuntimeError("`generate` has ended before the reply")
        except Exception as error:
            self._results.put(error.with_traceback(None))

    def _exchange_logits(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """As a logits processor: send the logits to the worker, and force the token it picks."""
        self._results.put(scores[0].to("cpu", torch.float32, copy=True))
        if (token := self._tokens.get()) is None:
            raise _GenerationStopped
        forced = torch.full_like(scores, -math.inf)
        forced[0, token] = 0
        return forced


class GenerateRunner(Runner):
    def __init__(self, weights: Weights, max_running: int) -> None:
        self.config = SchedulerConfig(max_running, max_running, sys.maxsize, sys.maxsize)
        self._weights = weights
        self._threads: dict[int, _GenerateThread] = {}

    def forward(self, batch: Sequence[BatchEntry]) -> list[Rows]:
        last = [self._run(entry) for entry in batch]
        pairs = zip(batch, last, strict=True)
        return [[row.numpy()] if entry.rows and row is not None else [] for entry, row in pairs]

    def release(self, slot: int) -> None:
        if run := self._threads.pop(slot, None):
            run.end()

    def prepare(self, request: Request) -> Sampler:
        if request.lora:
            self._weights.load_lora(request.lora)
        return TorchSampler(request, self._weights.device)

    def close(self) -> None:
        for slot in list(self._threads):
            self.release(slot)
        del self._weights
        gc.collect()
        placement.return_cached_memory()

    def _run(self, entry: BatchEntry) -> torch.Tensor | None:
        request, logits = entry.request, None
        # The prompt is prefilled whole, with the entry that completes it.
        length = len(request.prompt) - request.given_reply
        if entry.position + len(entry.tokens) < length:
            return None
        with self._weights.running(request.lora):
            if entry.slot not in self._threads:
                max_tokens = request.given_reply + request.stopping.max_tokens + 1
                prompt = request.prompt.tokens[:length]
                self._threads[entry.slot] = _GenerateThread(self._weights, prompt, max_tokens)
                logits = self._threads[entry.slot].logits()
            for token in entry.tokens[max(0, length - entry.position) :]:
                logits = self._threads[entry.slot].logits_after(token)
        return logits
