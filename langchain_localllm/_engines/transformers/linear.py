"""Linear layers for a few tokens at once, on a CPU for which MKL has no good kernel.

On AMD CPUs, MKL multiplies one token on a single thread, and for a few tokens it first copies the
whole weight. A batched product with blocks of the weight's rows on the left avoids both.
"""

import math
from typing import Any

import torch

from .. import hardware

# With more tokens, MKL's copy of the weight pays for itself.
_MAX_TOKENS = 128


class BlockedLinear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        outputs, width = self.weight.shape
        if not 0 < input.numel() <= _MAX_TOKENS * width:
            return super().forward(input)
        blocks = math.gcd(outputs, 2 ** (torch.get_num_threads() - 1).bit_length())
        tokens = input.reshape(1, -1, width).mT.expand(blocks, -1, -1)
        product = torch.bmm(self.weight.unflatten(0, (blocks, -1)), tokens).flatten(0, 1).T
        output = product.reshape(*input.shape[:-1], outputs).contiguous()
        return output if self.bias is None else output + self.bias


def use_blocked_linear(model: Any) -> None:
    if not (torch.backends.mkl.is_available() and hardware.is_amd_cpu()):
        return
    for layer in model.modules():
        weight = layer.weight if type(layer) is torch.nn.Linear else None
        if weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            layer.__class__ = BlockedLinear
