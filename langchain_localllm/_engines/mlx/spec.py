"""MLX's `EngineSpec` and load options."""

from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from langchain_localllm._hub.sources import HubId, Location

from .. import hardware
from ..spec import SCHEDULER_OPTIONS, Claim, DiskCacheOptions, EngineSpec, is_installed
from ..transformers.spec import claims_checkpoint
from .files import WEIGHTS, find_lora, is_mlx_checkpoint

RELEASE = "0.32."
"""The releases of mlx-lm that work. Its caches are internal, and change between the others."""

Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(lambda dtype: str(dtype).rpartition(".")[2]),
]


class MlxOptions(DiskCacheOptions):
    dtype: Dtype | None = Field(default=None, frozen=True)
    """The type of unquantised weights. Unset, the saved one ("auto"), or float32 on a CPU."""
    draft_model: str | Path | None = Field(default=None, frozen=True)
    """A smaller model with the same vocabulary, which drafts tokens for speculative decoding."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""
    tokenizer_config: dict[str, Any] | None = Field(default=None, frozen=True)
    """Arguments of `AutoTokenizer.from_pretrained`, such as `eos_token`."""
    tokenizer: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """A loaded tokenizer, instead of the checkpoint's. `model` may then be a loaded model."""
    pipeline: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """Holds the loaded model, if you gave one as `model`. Leave it unset."""

    @property
    def _is_preloaded(self) -> bool:
        return self.pipeline is not None


def _is_preferred() -> bool:
    # mlx-lm depends on transformers, so only accelerate shows that our transformers extra is there.
    suits = hardware.is_apple_silicon() or not is_installed("accelerate")
    return suits and any(one.version.startswith(RELEASE) for one in distributions(name="mlx-lm"))


def _claims(location: Location) -> Claim:
    if is_mlx_checkpoint(location):
        return Claim.EXCLUSIVE
    is_readable = isinstance(location, HubId) or any(location.glob(WEIGHTS))
    return claims_checkpoint(location) if is_readable else Claim.NONE


MLX = EngineSpec(
    name="mlx",
    title="MLX",
    modules=("mlx", "mlx_lm"),
    claims=_claims,
    honours=SCHEDULER_OPTIONS | {"lora", "speculate"},
    loader=f"{__package__}.loading:loader",
    download=f"{__package__}.files:find_checkpoint",
    find_lora=find_lora,
    is_preferred=_is_preferred,
)
