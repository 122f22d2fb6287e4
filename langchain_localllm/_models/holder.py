"""What every class shares: naming a model, and holding, copying and closing it."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from langchain_core.utils import secret_from_env
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from langchain_localllm._backends.sources import HubId, locate
from langchain_localllm._migration.rules import Aliases
from langchain_localllm._models.handle import Handle
from langchain_localllm._models.options import refuse_unknown
from langchain_localllm._runtime.progress import download_bars


class ModelHolder(BaseModel):
    model_config = ConfigDict(
        extra="forbid", protected_namespaces=(), hide_input_in_errors=True, defer_build=True
    )

    provider: ClassVar[str]
    _aliases: ClassVar[Aliases] = Aliases({})

    model: str | Path = Field(frozen=True)
    """A local path, or a Hugging Face id."""
    revision: str | None = Field(default=None, frozen=True)
    """For a Hugging Face id: a branch, tag or commit."""
    token: SecretStr | None = Field(default_factory=secret_from_env("HF_TOKEN", default=None))
    """For gated and private repositories. By default HF_TOKEN, or the stored login."""
    progress: bool | None = None
    """Show progress bars. Unset, they show in a terminal or a notebook, and not in logs."""

    _handle: Handle = PrivateAttr(default_factory=Handle)
    _location: Path | HubId | None = PrivateAttr(default=None)

    @model_validator(mode="before")
    @classmethod
    def _in_our_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            values = cls._aliases.translate(values, cls.model_fields)
            refuse_unknown(values, cls.model_fields, cls.__name__)
        return values

    @field_validator("model")
    @classmethod
    def _as_text(cls, model: str | Path) -> str:
        if not model:
            raise ValueError("Give the path or the Hugging Face id of a model.")
        return os.fspath(model)

    def model_post_init(self, context: Any, /) -> None:
        # The one that Pydantic would write for the private attributes skips the other bases.
        super().model_post_init(context)

    def _open(self) -> None:
        """Check the environment, and then load."""
        self._check_engine()
        self._location = self._locate()
        self._held()
        try:
            self._after_loading()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _check_engine(self) -> None: ...

    @abstractmethod
    def _acquire(self) -> Any:
        """Find the model's files, and share or load it."""

    def _after_loading(self) -> None:
        """For subclasses, since Pydantic's wrapper of `model_post_init` skips second bases."""

    def _locate(self) -> Path | HubId | None:
        """None for a model that the user has loaded."""
        return locate(str(self.model))

    @property
    def _source(self) -> Path | HubId:
        return self._location or locate(str(self.model))

    def _held(self) -> Any:
        return self._handle.hold(self._acquire_with_progress)

    def _acquire_with_progress(self) -> Any:
        with self._loading():
            return self._acquire()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with download_bars(self.progress):
            yield

    def _secret_token(self) -> str | None:
        return (self.token and self.token.get_secret_value()) or None

    def close(self) -> None:
        """Release the model. Its memory is freed once no other object shares it."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some options changed and checked. It shares the model where it can."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        given = {name: getattr(copy, name) for name in self.model_fields_set}
        try:
            changes = self._aliases.translate(update, type(self).model_fields)
            return type(self)(**{**given, **changes})
        finally:
            copy.close()

    def __copy__(self) -> Self:
        return self._with_own_handle(super().__copy__())

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self._with_own_handle(super().__deepcopy__(memo))

    def _with_own_handle(self, copy: Self) -> Self:
        copy._handle = Handle()
        if self._handle.is_held:
            copy._held()
        return copy
