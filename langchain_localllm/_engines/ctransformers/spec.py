"""ctransformers' `EngineSpec` and load options."""

from pydantic import Field, field_validator

from langchain_localllm._hub.sources import GGML_MAGICS, HubId, Location, magic_of

from ..spec import SCHEDULER_OPTIONS, Claim, ContextOptions, EngineSpec, LoadOptions

PASS_TOKENS = 8

SAMPLING_NAMES = ("top_k", "top_p", "temperature", "repetition_penalty", "last_n_tokens")

MODEL_TYPES = (
    *("gpt2", "gptj", "gptneox", "dollyv2", "falcon", "llama", "mpt", "replit"),
    *("starcoder", "gptbigcode"),
)


class GgmlOptions(LoadOptions):
    model_type: str | None = Field(default=None, frozen=True)
    """The architecture, such as "gpt2", "llama" or "mpt". Unset, config.json or a GGUF names it."""
    model_file: str | None = Field(default=None, frozen=True)
    """Which file of a folder or a repository to load. Unset, the smallest."""
    lib: str | None = Field(default=None, frozen=True)
    """The build of the library: "avx2", "avx", "basic", or a path. Unset, it goes by the CPU."""
    threads: int | None = Field(default=None, ge=1, le=512, frozen=True)
    """Threads to compute on. Unset, one for each performance core."""
    gpu_layers: int = Field(default=0, ge=0, frozen=True)
    """Layers to put on the GPU, which needs the engine's CUDA or Metal build."""
    mmap: bool = Field(default=True, frozen=True)
    """For Llama and Falcon: map the file instead of reading it."""
    mlock: bool = Field(default=False, frozen=True)
    """For Llama and Falcon: keep the weights from being swapped out."""

    @field_validator("model_type")
    @classmethod
    def _check_model_type(cls, name: str | None) -> str | None:
        if name and "".join(filter(str.isalnum, name)) not in (*MODEL_TYPES, "gguf", "mistral"):
            raise ValueError(f"ctransformers has no {name!r}. It has: {', '.join(MODEL_TYPES)}.")
        return name


class CTransformersOptions(ContextOptions, GgmlOptions):
    batch_size: int = Field(default=PASS_TOKENS, ge=1, le=512, frozen=True)
    """Prompt tokens in one forward pass."""

    @field_validator("max_batch_size")
    @classmethod
    def _refuse_batching(cls, size: int | None) -> int | None:
        if (size or 1) > 1:
            raise ValueError(
                "ctransformers runs one request at a time, so leave `max_batch_size` unset. "
                "Every other engine batches."
            )
        return size


class CTransformersEmbeddingOptions(GgmlOptions):
    n_ctx: int | None = Field(default=None, ge=4, frozen=True)
    """The maximum length of a text in tokens. Unset, 2,048."""


def _claims(location: Location) -> Claim:
    if isinstance(location, HubId):
        return Claim.CERTAIN if "ggml" in location.name else Claim.NONE
    is_ggml = location.is_file() and magic_of(location) in GGML_MAGICS
    return Claim.CERTAIN if is_ggml else Claim.NONE


CTRANSFORMERS = EngineSpec(
    name="ctransformers",
    title="ctransformers",
    modules=("ctransformers",),
    claims=_claims,
    honours=SCHEDULER_OPTIONS,
    loader=f"{__package__}.loading:loader",
    download="langchain_localllm._hub.ggml:find_ggml",
    embedding_loader=f"{__package__}.embedder:loader",
)
