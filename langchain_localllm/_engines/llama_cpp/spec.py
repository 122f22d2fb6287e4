"""llama.cpp's `EngineSpec` and load options."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from langchain_localllm._hub.lora import gguf_lora
from langchain_localllm._hub.sources import HubId, Location

from ..spec import SCHEDULER_OPTIONS, Claim, DiskCacheOptions, EngineSpec, LoadOptions

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
OWN_HEAD = "mtp"
"""The `draft_model` that stands for the model's own multi-token prediction head."""


class GgufOptions(LoadOptions):
    n_gpu_layers: int | None = Field(default=None, ge=-1, frozen=True)
    """Layers to put on the GPU: -1 for all, 0 for none. Unset, as many as fit."""
    n_threads: int | None = Field(default=None, ge=1, le=512, frozen=True)
    """Threads to compute on. Unset, one for each performance core."""
    n_batch: int | None = Field(default=None, ge=1, le=65536, frozen=True)
    """The most prompt tokens to prefill in one step."""
    use_mlock: bool = Field(default=False, frozen=True)
    """Keep the weights from being swapped out."""


class LlamaCppOptions(DiskCacheOptions, GgufOptions):
    flash_attn: bool | None = Field(default=None, frozen=True)
    """Whether to use flash attention. Unset, it is used where the device has it."""
    type_k: CacheType = Field(default="f16", frozen=True)
    """The type of the KV cache's keys. "q8_0" nearly halves their memory."""
    type_v: CacheType = Field(default="f16", frozen=True)
    """The type of the KV cache's values. A quantised type needs flash attention."""
    use_mmap: bool | None = Field(default=None, frozen=True)
    """Whether to map the file instead of reading it. True also allows one larger than memory."""
    vocab_only: bool = Field(default=False, frozen=True)
    """Load no weights, to count tokens only."""
    draft_model: str | Path | None = Field(default=None, frozen=True)
    """What drafts tokens: a smaller GGUF of the same vocabulary, or "mtp", the model's own head."""
    mmproj: Literal[False] | str | Path | None = Field(default=None, frozen=True)
    """A vision model's projector. Unset, the one in its repository or folder. False uses none."""
    n_cpu_moe: int | None = Field(default=None, ge=0, le=512, frozen=True)
    """Keep the experts of the first N layers in host memory. Unset, as few as make it fit."""
    override_tensor: str | None = Field(default=None, frozen=True)
    """Place tensors by name, as "regex=CPU,regex=CUDA0". No experts are then moved for you."""
    rpc_servers: list[str] | None = Field(default=None, max_length=15, frozen=True)
    """llama.cpp's RPC servers, as "host:port". They take the layers that no local GPU holds."""

    @field_validator("rpc_servers")
    @classmethod
    def _check_servers(cls, servers: list[str] | None, info: ValidationInfo) -> list[str] | None:
        for server in servers or ():
            found = re.fullmatch(r"[A-Za-z0-9_.-]+:([0-9]{1,5})", server)
            if not (found and 0 < int(found[1]) < 65536):
                raise ValueError(
                    f'{server!r} is not "host:port". Give a name or an IPv4 address, and a port.'
                )
        if servers and len(set(servers)) < len(servers):
            raise ValueError("A server is listed twice. List each once.")
        if servers and info.data.get("n_gpu_layers") == 0:
            raise ValueError("With n_gpu_layers=0 no server gets a layer. Leave one of them unset.")
        return servers

    @field_validator("override_tensor")
    @classmethod
    def _check_places(cls, text: str | None) -> str | None:
        for pattern, kind in _places(text):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
            if not (pattern and kind):
                raise ValueError('Write a pattern and a place, as in "ffn_.*_exps=CPU".')
        return text

    @property
    def _tensor_places(self) -> list[tuple[str, str]]:
        return _places(self.override_tensor)


def _places(text: str | None) -> list[tuple[str, str]]:
    return [entry.rpartition("=")[::2] for entry in text.split(",")] if text else []


class LlamaCppEncoderOptions(GgufOptions):
    n_ctx: int | None = Field(default=None, ge=4, frozen=True)
    """The maximum length of a text in tokens. Unset, the trained length up to 2,048."""
    cache_type: CacheType = Field(default="f16", frozen=True)
    """The type of the KV cache, which only decoder models have."""
    verbose: bool = False
    """Show llama.cpp's log while the model loads."""


class LlamaCppEmbeddingOptions(LlamaCppEncoderOptions):
    pooling: Literal["mean", "cls", "last"] | None = Field(default=None, frozen=True)
    """How the tokens become one vector. Unset, as the file says, or else their mean."""


def _claims(location: Location) -> Claim:
    if isinstance(location, HubId):
        if "gguf" in location.name:
            return Claim.CERTAIN
        return Claim.LIKELY if location.variant else Claim.NONE
    # Any single file is claimed, since this loader explains what is wrong with one of another kind.
    is_likely = location.is_file() or any(location.rglob("*.[gG][gG][uU][fF]"))
    return Claim.LIKELY if is_likely else Claim.NONE


LLAMA_CPP = EngineSpec(
    name="llamacpp",
    title="llama.cpp",
    modules=("llama_cpp",),
    claims=_claims,
    honours=SCHEDULER_OPTIONS | {"lora", "speculate"},
    loader=f"{__package__}.loading:loader",
    embedding_loader=f"{__package__}.embedder:loader",
    cross_encoder_loader=f"{__package__}.embedder:cross_encoder_loader",
    download="langchain_localllm._hub.gguf:find_gguf",
    find_lora=gguf_lora,
)
