"""Extends our sampler with transformers-style logits processors and stopping criteria."""

from collections.abc import Sequence

import torch

from langchain_localllm._runtime.request import Hooks, Request
from langchain_localllm._runtime.sampling.filters import Logits
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import Rows

# Finite, so that a grammar can still take a token that the checkpoint bans.
_BAN = -1e9


def to_host(logits: Sequence[torch.Tensor]) -> list[Rows]:
    """Copy all entries' logits to the host in one transfer, since each transfer stalls a GPU."""
    rows = iter(torch.cat(list(logits)).cpu().numpy())
    return [[next(rows) for _ in range(len(own))] for own in logits]


class TorchSampler(Sampler):
    def __init__(self, request: Request, device: torch.device, builtin: Hooks = ()) -> None:
        """`builtin` are the checkpoint's own processors. The user's get tensors on `device`."""
        super().__init__(request)
        self._criteria, self._device = request.stopping.criteria, device
        self._has_hooks = bool(self._criteria or request.sampling.logits_processor)
        self._builtin = builtin
        self._tokens = list(request.prompt.tokens)
        self._scores: torch.Tensor | None = None

    def accept(self, token: int) -> None:
        super().accept(token)
        self._tokens.append(token)

    def meets_stopping_criteria(self) -> bool:
        return any(criterion(self._ids(self._device), self._scores) for criterion in self._criteria)

    def _ids(self, device: torch.device) -> torch.Tensor:
        return torch.tensor([self._tokens], device=device)

    def _process_logits(self, logits: Logits) -> None:
        super()._process_logits(logits)
        row = torch.from_numpy(logits)[None]
        for processor in self._builtin:
            row[:] = processor(self._ids(row.device), row).clamp(min=_BAN)
        if self._has_hooks:
            ids, self._scores = self._ids(self._device), row.to(self._device, copy=True)
            for processor in self.sampling.logits_processor:
                self._scores = processor(ids, self._scores)
            row[:] = self._scores
