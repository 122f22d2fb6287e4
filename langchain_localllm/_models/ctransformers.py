"""Old GGML models on ctransformers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr, field_validator, model_validator
from typing_extensions import Self

from langchain_localllm._backends import hardware
from langchain_localllm._backends.ctransformers.files import ModelFile, find_ggml
from langchain_localllm._backends.sources import magic_of, require_engine
from langchain_localllm._models.base import LocalModel, fingerprint
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._models.options import refuse_unknown
from langchain_localllm._models.runs import Tally
from langchain_localllm._runtime.sharing import Lease

_MODEL_TYPES = (
    *("gpt2", "gptj", "gptneox", "dollyv2", "falcon", "llama", "mpt", "replit"),
    *("starcoder", "gptbigcode"),
)
_SAMPLING_KEYS = ("top_k", "top_p", "temperature", "repetition_penalty", "last_n_tokens")
_OPTION_OF_KEY = {
    **{key: key for key in (*_SAMPLING_KEYS, "seed", "stop", "reset")},
    **{key: key for key in ("batch_size", "threads", "gpu_layers", "mmap", "mlock")},
    "max_new_tokens": "max_tokens",
    "context_length": "n_ctx",
    "stream": "streaming",
}
_UNSET_AT_MINUS_ONE = ("seed", "threads", "context_length", "last_n_tokens")


class _OnCTransformers(LocalModel):
    provider: ClassVar[str] = "ctransformers"

    model_type: str | None = Field(default=None, frozen=True)
    """The architecture, such as "gpt2", "llama" or "mpt". Unset, config.json or a GGUF names it."""
    model_file: str | None = Field(default=None, frozen=True)
    """The file in a folder or a repository. Unset, the smallest."""
    lib: str | None = Field(default=None, frozen=True)
    """The build of the library: "avx2", "avx", "basic", or a path. Unset, it goes by the CPU."""
    batch_size: int = Field(default=8, ge=1, le=512, frozen=True)
    """Prompt tokens in one forward pass."""
    threads: int | None = Field(default=None, ge=1, le=512, frozen=True)
    """Threads to compute on. Unset, one for each performance core."""
    gpu_layers: int = Field(default=0, ge=0, frozen=True)
    """Layers to put on the GPU, which needs the engine's CUDA or Metal build."""
    mmap: bool = Field(default=True, frozen=True)
    """For Llama and Falcon: map the file instead of reading it."""
    mlock: bool = Field(default=False, frozen=True)
    """For Llama and Falcon: keep the weights from being swapped out."""
    config: dict[str, Any] | None = Field(default=None, frozen=True, exclude=True, repr=False)
    """Options under ctransformers' own keys. They become the options of the same meaning."""

    @model_validator(mode="before")
    @classmethod
    def _spread_config(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        options = dict(values)
        for source in ("config", "model_kwargs"):
            if not isinstance(given := options.get(source), Mapping):
                continue
            del options[source]
            refuse_unknown(given, _OPTION_OF_KEY, f"ctransformers' `{source}`")
            for key, value in given.items():
                if value is not None and not (key in _UNSET_AT_MINUS_ONE and value == -1):
                    _set_once(options, _OPTION_OF_KEY[key], value)
        if "reset" not in cls.model_fields and not options.pop("reset", True):
            raise ValueError("A chat goes on from its messages, so `reset` stays True.")
        return options

    @field_validator("model_type")
    @classmethod
    def _check_model_type(cls, name: str | None) -> str | None:
        if name and "".join(filter(str.isalnum, name)) not in (*_MODEL_TYPES, "gguf", "mistral"):
            raise ValueError(f"ctransformers has no {name!r}. It has: {', '.join(_MODEL_TYPES)}.")
        return name

    def _check_engine(self) -> None:
        if (self.max_batch_size or 1) > 1:
            raise ValueError(
                "ctransformers runs one request at a time, so leave `max_batch_size` unset. "
                "Every other engine batches."
            )
        require_engine("ctransformers", "ctransformers")

    def _acquire(self) -> Lease:
        from langchain_localllm._backends.ctransformers import runner

        file = find_ggml(self._location, self.model_file, self.revision, self._secret_token())
        defaults = file.config.get("task_specific_params", {}).get("text-generation", {})
        settings = runner.Settings(
            path=file.path,
            model_type=self._type_of(file),
            lib=self.lib,
            n_ctx=self.n_ctx,
            gpu_layers=self.gpu_layers,
            mmap=self.mmap,
            mlock=self.mlock,
            batch_size=self.batch_size,
            threads=self.threads or hardware.performance_cores(),
            keeps_prefix=self.prefix_cache_bytes != 0,
            sampling_defaults={k: defaults[k] for k in _SAMPLING_KEYS if defaults.get(k, -1) >= 0},
        )
        return Lease((repr(settings), fingerprint(file.path)), partial(runner.load, settings))

    def _type_of(self, file: ModelFile) -> str:
        if magic_of(file.path) == b"GGUF":
            return "gguf"
        if name := self.model_type or file.config.get("model_type"):
            return str(name)
        raise ValueError(
            f"A GGML file does not name its architecture. Set `model_type` for {file.path.name} "
            f"to one of: {', '.join(_MODEL_TYPES)}."
        )


def _set_once(options: dict[str, Any], name: str, value: Any) -> None:
    if options.setdefault(name, value) != value:
        raise ValueError(f"{name} is given as both {options[name]!r} and {value!r}. Give it once.")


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


class ChatCTransformers(_OnCTransformers, LocalChatModel):
    """Chat, tools and structured output with an old GGML model, which needs a `chat_template`.

    Example:
        chat = ChatCTransformers(model="llama-2-7b-chat.ggmlv3.q4_0.bin", model_type="llama",
                                 chat_template="llama2")
        chat.invoke("Hello!")
    """
