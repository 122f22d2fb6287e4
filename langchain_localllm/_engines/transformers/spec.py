"""transformers' `EngineSpec` and load options."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from langchain_localllm._hub.sources import HubId, Location

from ..spec import SCHEDULER_OPTIONS, Claim, DiskCacheOptions, EngineSpec, LoadOptions, is_installed

Dtype = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    BeforeValidator(lambda dtype: str(dtype).removeprefix("torch.")),
]


class TransformersOptions(DiskCacheOptions):
    dtype: Dtype | None = Field(default=None, frozen=True)
    """The weights' type. Unset, float32 on a CPU and half on a GPU. "auto" keeps the saved one."""
    device_map: str | int | dict[str, Any] | None = Field(default=None, frozen=True)
    """Where the weights go, as in `from_pretrained`. Unset, the GPUs if there are any."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""
    pipeline: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """A ready-made pipeline, whose model and settings are used."""
    tokenizer: Any = Field(default=None, frozen=True, exclude=True, repr=False)
    """A loaded tokenizer, instead of the checkpoint's. `model` may then be a loaded model."""

    @property
    def _is_preloaded(self) -> bool:
        return self.pipeline is not None


class EncoderOptions(LoadOptions):
    device: Annotated[str, BeforeValidator(str)] | None = Field(default=None, frozen=True)
    """The device to run on, such as "cpu" or "cuda:1". Unset, a GPU if there is one."""
    trust_remote_code: bool = Field(default=False, frozen=True)
    """Run the Python code that comes with the model."""
    cache_folder: str | Path | None = Field(default=None, frozen=True)
    """Where the model is kept, instead of the Hugging Face cache."""
    model_kwargs: dict[str, Any] = Field(default_factory=dict, frozen=True)
    """Further arguments of `SentenceTransformer`, or of `CrossEncoder`."""


class SentenceTransformersOptions(EncoderOptions):
    model: str | Path = Field(default="sentence-transformers/all-mpnet-base-v2", frozen=True)
    """A local folder, or a Hugging Face id."""
    multi_process: bool = Field(default=False, frozen=True)
    """Spread each batch over a process for each GPU. A script then needs a `__main__` guard."""


def claims_checkpoint(location: Location) -> Claim:
    if isinstance(location, HubId):
        return Claim.POSSIBLE
    has_weights = any(location.glob("*.safetensors")) or any(location.glob("*.bin"))
    is_checkpoint = has_weights and (location / "config.json").exists()
    return Claim.CERTAIN if is_checkpoint and is_installed("transformers") else Claim.POSSIBLE


TRANSFORMERS = EngineSpec(
    name="transformers",
    title="transformers",
    modules=("transformers", "torch", "accelerate"),
    embedding_modules=("sentence_transformers",),
    claims=claims_checkpoint,
    honours=SCHEDULER_OPTIONS | {"lora", "speculate", "logits_processor", "stopping_criteria"},
    loader=f"{__package__}.loading:loader",
    embedding_loader=f"{__package__}.embedder:loader",
    cross_encoder_loader=f"{__package__}.embedder:cross_encoder_loader",
)
