"""Sampling with transformers' own logits warpers, on the model's device."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from langchain_localllm._runtime.request import Request
from langchain_localllm._runtime.sampling.sampler import Sampler


class TorchSampler(Sampler):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        sampling = request.sampling
        self._warpers = [
            warper(value)
            for warper, value, off in (
                (TopPLogitsWarper, sampling.top_p, 1),
                (MinPLogitsWarper, sampling.min_p, 0),
                (TypicalLogitsWarper, sampling.typical_p, 1),
            )
            if value != off
        ]
        self._random = np.random.default_rng(sampling.seed)
        self._criteria = request.stopping.criteria
        has_hooks = self._criteria or sampling.logits_processor
        self._ids = torch.tensor([request.prompt.tokens]) if has_hooks else None
        self._scores: torch.Tensor | None = None

    def accept(self, token: int) -> None:
        super().accept(token)
        if self._ids is not None:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], dim=1)

    def meets_stopping_criteria(self) -> bool:
        return any(criterion(self._ids, self._scores) for criterion in self._criteria)

    def _process_logits(self, logits: torch.Tensor) -> None:
        super()._process_logits(logits)
        if self._ids is not None:
            self._ids, self._scores = self._ids.to(logits.device), logits[None].clone()
            for processor in self.sampling.logits_processor:
                self._scores = processor(self._ids, self._scores)
            logits[:] = self._scores[0]

    def _place(self, array: np.ndarray[Any, Any], beside: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(array).to(beside.device)

    def _to_numpy(self, logits: torch.Tensor) -> np.ndarray[Any, Any]:
        return np.asarray(logits.cpu().numpy())

    def _log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.log_softmax(-1)

    def _top(self, scores: torch.Tensor, count: int) -> list[int]:
        return list(scores.topk(count).indices.tolist())

    def _draw(self, logits: torch.Tensor) -> int:
        # top_k keeps the same tokens at any temperature, and makes the rest cheap.
        top_k = self.sampling.top_k
        scores, ids = logits.topk(top_k) if 0 < top_k < len(logits) else (logits, None)
        scores = ((scores - scores.max()) / self.sampling.temperature)[None]
        for warper in self._warpers:
            scores = warper(None, scores)
        probabilities = scores[0].softmax(-1)
        possible = probabilities.nonzero()[:, 0]
        cumulative = probabilities[possible].cumsum(0)
        # One number from the request's own generator: a seed means the same on every device.
        index = possible[(cumulative[:-1] < self._random.random() * cumulative[-1]).sum()]
        return int(index if ids is None else ids[index])
