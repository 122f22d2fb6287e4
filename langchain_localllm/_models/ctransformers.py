"""Old GGML models on ctransformers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field, PrivateAttr, field_validator
from typing_extensions import Self

from langchain_localllm._backends import hardware
from langchain_localllm._backends.ctransformers.files import ModelFile, find_ggml
from langchain_localllm._backends.sources import magic_of, require_engine, version_of
from langchain_localllm._migration import community
from langchain_localllm._migration.rules import accepting
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.embeddings import LocalEmbeddings
from langchain_localllm._models.holder import ModelHolder
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.runs import Tally
from langchain_localllm._runtime.embedder import SharedEmbedder, share
from langchain_localllm._runtime.sharing import Lease

if TYPE_CHECKING:
    from langchain_localllm._backends.ctransformers.runner import Settings

_PASS_TOKENS = 8
_MODEL_TYPES = (
    *("gpt2", "gptj", "gptneox", "dollyv2", "falcon", "llama", "mpt", "replit"),
    *("starcoder", "gptbigcode"),
)


class _Ggml(ModelHolder):
    provider: ClassVar[str] = "ctransformers"

    model_type: str | None = Field(default=None, frozen=True)
    """The architecture, such as "gpt2", "llama" or "mpt". Unset, config.json or a GGUF names it."""
    model_file: str | None = Field(default=None, frozen=True)
    """The file in a folder or a repository. Unset, the smallest."""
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
        if name and "".join(filter(str.isalnum, name)) not in (*_MODEL_TYPES, "gguf", "mistral"):
            raise ValueError(f"ctransformers has no {name!r}. It has: {', '.join(_MODEL_TYPES)}.")
        return name

    def _check_engine(self) -> None:
        require_engine("ctransformers", "ctransformers")

    def _settings(self, n_ctx: int | None, pass_tokens: int, keeps_prefix: bool) -> Settings:
        from langchain_localllm._backends.ctransformers.runner import Settings

        file = find_ggml(self._source, self.model_file, self.revision, self._secret_token())
        defaults = file.config.get("task_specific_params", {}).get("text-generation", {})
        sampling = (key for key in community.CTRANSFORMERS_SAMPLING if defaults.get(key, -1) >= 0)
        return Settings(
            path=file.path,
            model_type=self._type_of(file),
            lib=self.lib,
            n_ctx=n_ctx,
            gpu_layers=self.gpu_layers,
            mmap=self.mmap,
            mlock=self.mlock,
            batch_size=pass_tokens,
            threads=self.threads or hardware.performance_cores(),
            keeps_prefix=keeps_prefix,
            sampling_defaults={key: defaults[key] for key in sampling},
        )

    def _type_of(self, file: ModelFile) -> str:
        if magic_of(file.path) == b"GGUF":
            return "gguf"
        if name := self.model_type or file.config.get("model_type"):
            return str(name)
        raise ValueError(
            f"A GGML file does not name its architecture. Set `model_type` for {file.path.name} "
            f"to one of: {', '.join(_MODEL_TYPES)}."
        )


class _OnCTransformers(LocalModel, _Ggml):
    batch_size: int = Field(default=_PASS_TOKENS, ge=1, le=512, frozen=True)
    """Prompt tokens in one forward pass."""

    def _check_engine(self) -> None:
        if (self.max_batch_size or 1) > 1:
            raise ValueError(
                "ctransformers runs one request at a time, so leave `max_batch_size` unset. "
                "Every other engine batches."
            )
        super()._check_engine()

    def _acquire(self) -> Lease:
        from langchain_localllm._backends.ctransformers import runner

        settings = self._settings(self.n_ctx, self.batch_size, self.prefix_cache_bytes != 0)
        return Lease((repr(settings), version_of(settings.path)), partial(runner.load, settings))


@accepting(community.CTRANSFORMERS)
class CTransformers(_OnCTransformers, LocalLLM):
    """Text completion with an old GGML model, in this process.

    Example:
        llm = CTransformers(model="marella/gpt-2-ggml", config={"max_new_tokens": 64})
        llm.invoke("The three primary colours are")
    """

    reset: bool = True
    """False makes each prompt go on from this object's earlier prompts and replies."""

    _earlier: list[int] = PrivateAttr(default_factory=list)

    def _prompt_ids(self, prompt: str) -> list[int]:
        if self.reset or not self._earlier:
            return super()._prompt_ids(prompt)
        return self._earlier + self._lease().facts.vocabulary.encode_inside(prompt)

    def _remember(self, prompt: str, tally: Tally) -> None:
        if not self.reset:
            ends = tally.request.stopping.tokens
            reply = [choice.token for choice in tally.choices if choice.token not in ends]
            # In place, since a call works on a view of this object.
            self._earlier[:] = self._prompt_ids(prompt) + reply

    def _after_loading(self) -> None:
        if not self.reset:
            if self.cache:
                raise ValueError(
                    "With reset=False a reply depends on earlier calls. Leave `cache` unset."
                )
            self.cache = False

    def _with_own_handle(self, copy: Self) -> Self:
        copy._earlier = []
        return super()._with_own_handle(copy)


@accepting(community.CHAT_CTRANSFORMERS)
class ChatCTransformers(_OnCTransformers, LocalChatModel):
    """Chat, tools and structured output with an old GGML model, which needs a `chat_template`.

    Example:
        chat = ChatCTransformers(model="llama-2-7b-chat.ggmlv3.q4_0.bin", model_type="llama",
                                 chat_template="llama2")
        chat.invoke("Hello!")
    """


@accepting(community.CTRANSFORMERS_EMBEDDINGS)
class CTransformersEmbeddings(LocalEmbeddings, _Ggml):
    """The last token's hidden state in an old GGML Llama or Falcon model.

    Example:
        embeddings = CTransformersEmbeddings(model="llama-7b.ggmlv3.q4_0.bin", model_type="llama")
        embeddings.embed_query("Where is Oslo?")
    """

    n_ctx: int | None = Field(default=None, ge=4, frozen=True)
    """The most tokens of a text. Unset, 2,048."""

    def _acquire(self) -> SharedEmbedder:
        from langchain_localllm._backends.ctransformers.embedder import CTransformersEmbedder

        settings = self._settings(self.n_ctx, _PASS_TOKENS, keeps_prefix=False)
        key = repr(settings), version_of(settings.path)
        return share(key, partial(CTransformersEmbedder, settings))
