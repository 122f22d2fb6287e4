"""Linear layers on oneDNN, for a CPU on which MKL has no good kernel.

PyTorch multiplies float32 with MKL. On AMD CPUs that leaves AVX-512 unused, runs one token on a
single thread, and for a few tokens first copies the whole weight. oneDNN is in PyTorch too.
"""

from typing import Any

import torch

from .. import hardware


class OneDnnLinear(torch.nn.Linear):  # type: ignore[misc]
    """A linear layer for inference only, since its kernel has no gradient."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel():  # As for an expert that no token was routed to.
            return super().forward(input)
        # `torch.compile` emits this. The public way to the kernel copies its input and output.
        return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")


def use_onednn_linear(model: Any) -> None:
    has_choice = torch.backends.mkl.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    if not (has_choice and hardware.is_amd_cpu()):
        return
    for layer in model.modules():
        weight = layer.weight if type(layer) is torch.nn.Linear else None
        if weight is not None and weight.is_cpu and weight.dtype == torch.float32:
            layer.__class__ = OneDnnLinear
