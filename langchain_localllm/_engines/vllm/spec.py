"""The `EngineSpec`s and load options of vLLM and of its fork Aphrodite."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from .. import hardware
from ..spec import RARE_SAMPLERS, ContextOptions, EngineSpec, is_installed
from ..transformers.spec import claims_checkpoint

Dtype = Annotated[
    Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
    BeforeValidator(lambda dtype: str(dtype).removeprefix("torch.")),
]


class ServingOptions(ContextOptions):
    tensor_parallel_size: int | None = Field(default=None, ge=1, frozen=True)
    """The number of GPUs over which each layer is split."""
    pipeline_parallel_size: int | None = Field(default=None, ge=1, frozen=True)
    """The number of stages into which the layers are divided, often one for each node."""
    distributed_executor_backend: str | None = Field(default=None, frozen=True)
    """What runs the parallel workers: "mp" on one machine, or "ray" across several."""
    trust_remote_code: bool | None = Field(default=None, frozen=True)
    """Run the Python code that comes with the model. Off by default."""
    dtype: Dtype | None = Field(default=None, frozen=True)
    """The weights' type. Unset, the engine chooses by the checkpoint."""
    download_dir: str | Path | None = Field(default=None, frozen=True)
    """Where the weights are kept, instead of the Hugging Face cache."""
    quantization: str | None = Field(default=None, frozen=True)
    """The quantisation method, such as "awq" or "fp8". Unset, the checkpoint's own."""
    max_model_len: int | None = Field(default=None, ge=2, frozen=True)
    """The engine's context length. Unset, `n_ctx`, or as much of the trained length as fits."""
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1, frozen=True)
    """The share of each GPU's memory that the engine takes. Unset, 0.9."""


class VllmOptions(ServingOptions):
    vllm_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """On vLLM: any other argument of `vllm.LLM`."""


class AphroditeOptions(ServingOptions):
    aphrodite_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """On Aphrodite: any other argument of `aphrodite.LLM`."""


def _is_preferred(package: str) -> bool:
    # Both depend on transformers, so only accelerate shows that our transformers extra is there.
    return is_installed(package) and (
        not is_installed("accelerate") or hardware.find_gpu() in ("NVIDIA", "AMD")
    )


def _spec(package: str, title: str, samplers: frozenset[str]) -> EngineSpec:
    return EngineSpec(
        name=package,
        title=title,
        modules=(package,),
        claims=claims_checkpoint,
        honours=samplers | {"lora", "prompt_logprobs"},
        loader=f"{__package__}.loading:loader",
        scores_after_mask=True,
        is_preferred=partial(_is_preferred, package),
    )


VLLM = _spec("vllm", "vLLM", frozenset())
APHRODITE = _spec("aphrodite", "Aphrodite", RARE_SAMPLERS)
