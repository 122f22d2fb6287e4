"""Wraps the llama library's log, its parameter structs and `llama_model`."""

import ctypes
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp as lib
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common import progress

from . import amx, devices, ggml
from .interface import check_interface
from .long_runs import long_runs, tokenize_in_windows

_logger = logging.getLogger("langchain_localllm.llama_cpp")
RELEASE = lib.__version__
_LOG_LEVEL_ERROR = 4
_this_thread = threading.local()
_errors: deque[str] = deque(maxlen=6)


def _log(level: int, text: bytes, _user_data: Any) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_LEVEL_ERROR:
        _errors.append(line)
        _this_thread.has_error = True
    _logger.debug("%s", line)
    getattr(_this_thread, "lines", []).append(line)


log_callback = lib.llama_log_callback(_log)


@cache
def initialize() -> None:
    check_interface()
    lib.llama_log_set(log_callback, None)
    ggml.load_plugins()
    lib.llama_backend_init()


@contextmanager
def log_on_stderr() -> Iterator[None]:
    handler, level = logging.StreamHandler(), _logger.level
    _logger.addHandler(handler)
    _logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)


@contextmanager
def recorded_log() -> Iterator[list[str]]:
    """Collect the lines that llama.cpp logs on this thread into the yielded list."""
    _this_thread.lines = []
    try:
        yield _this_thread.lines
    finally:
        del _this_thread.lines


def logs_error(action: Callable[[], object]) -> bool:
    """Run `action`, and return whether llama.cpp logged an error on this thread meanwhile."""
    _this_thread.has_error = False
    action()
    return bool(_this_thread.has_error)


def load_mode(*, use_mmap: bool | None, use_mlock: bool) -> dict[str, Any]:
    if use_mmap is None and not use_mlock:
        return {}
    wanted = {"MMAP": use_mmap is not False, "MLOCK": use_mlock}
    name = "_".join(mode for mode, is_wanted in wanted.items() if is_wanted) or "NONE"
    return {"load_mode": getattr(lib, f"LLAMA_LOAD_MODE_{name}")}


def pooling_type(name: str) -> int:
    return int(getattr(lib, f"LLAMA_POOLING_TYPE_{name.upper()}"))


def take_errors() -> str:
    """Return and clear llama.cpp's logged errors, which are its only account of a failure."""
    return "; ".join(_errors.popleft() for _ in range(len(_errors)))


def read_metadata(path: Path) -> dict[str, Any]:
    take_errors()
    metadata = ggml.read_metadata(path)
    if metadata is None or "general.architecture" not in metadata:
        raise ModelInvalidRequestError(
            f"{path} is cut short or damaged ({take_errors()}). Download it again."
        )
    return metadata


def model_parameter_names() -> set[str]:
    return _plain_fields(lib.llama_model_params) | {"tensor_split"}


def context_parameter_names() -> set[str]:
    return _plain_fields(lib.llama_context_params)


def _plain_fields(structure: Any) -> set[str]:
    plain = (ctypes.c_bool, ctypes.c_int32, ctypes.c_uint32, ctypes.c_float, ctypes.c_size_t)
    return {name for name, kind in structure._fields_ if kind in plain}


def with_fields(structure: Any, fields: Mapping[str, Any]) -> Any:
    for name, value in fields.items():
        try:
            setattr(structure, name, value)
        except TypeError as error:
            raise ValueError(f"{name}={value!r} does not suit llama.cpp: {error}") from None
    return structure


def free_with(owner: object, free: Callable[[Any], None], handle: Any) -> Callable[[], Any]:
    """Call `free(handle)` when `owner` is garbage-collected, and return the finalizer."""
    finalizer = weakref.finalize(owner, free, handle)
    # Not at exit: the workers then free their handles in order, once they have stopped using them.
    finalizer.atexit = False
    return finalizer


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _as_overrides(placed: Sequence[tuple[str, str]], gpus: Sequence[devices.Device]) -> Any:
    """Build a null-terminated C array of tensor overrides from (pattern, buffer type) pairs."""
    types = devices.buffer_types(gpus)
    if unknown := [name for _, name in placed if name not in types]:
        raise ValueError(
            f"`override_tensor` names {unknown[0]!r}. This model can use: {', '.join(types)}."
        )
    entries = (_Override(pattern.encode(), types[name]) for pattern, name in placed)
    return (_Override * (len(placed) + 1))(*entries)


class Weights:
    """A model's weights and vocabulary, freed with the last reference.

    Unlike llama.cpp, it uses no GPU unless `parameters` lists it under "devices".
    """

    def __init__(
        self, path: Path, parameters: Mapping[str, Any], shown: bool | None = False
    ) -> None:
        fields = dict(parameters)
        self.gpus: Sequence[devices.Device] = fields.get("devices", ())
        self._handles = (ctypes.c_void_p * (len(self.gpus) + 1))(*(g.handle for g in self.gpus))
        fields["devices"] = ctypes.addressof(self._handles)
        if not fields.get("vocab_only") and amx.is_broken():
            fields["use_extra_bufts"] = False
        if shares := fields.get("tensor_split"):
            fields["tensor_split"] = (ctypes.c_float * lib.llama_max_devices())(*shares)
        if placed := fields.get("tensor_buft_overrides"):
            self._placements = _as_overrides(placed, self.gpus)
            fields["tensor_buft_overrides"] = ctypes.addressof(self._placements)
        self._parameters = with_fields(lib.llama_model_default_params(), fields)
        take_errors()
        with progress.bar(f"Loading {path.name}", 100, shown) as bar:

            def report(done: float, _user_data: Any) -> bool:
                bar.update(int(100 * done) - bar.n)
                return True

            self._parameters.progress_callback = lib.llama_progress_callback(report)
            self.handle = lib.llama_model_load_from_file(os.fsencode(path), self._parameters)
        if not self.handle:
            raise _load_failure(path, take_errors())
        free_with(self, lib.llama_model_free, self.handle)
        self.vocab = lib.llama_model_get_vocab(self.handle)
        self.n_vocab = int(lib.llama_vocab_n_tokens(self.vocab))
        self.bos, self.eos = lib.llama_vocab_bos(self.vocab), lib.llama_vocab_eos(self.vocab)
        self.adds_bos = bool(lib.llama_vocab_get_add_bos(self.vocab))
        model = self.handle
        self.is_recurrent = lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model)
        self.n_layers = int(lib.llama_model_n_layer(model))
        self.width = int(lib.llama_model_n_embd_out(model))
        self.window = int(lib.llama_model_n_swa(model))
        is_other = lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model)
        self.predicts_next_token = not is_other
        self._loras: dict[object, Any] = {}

    def lora(self, key: object, path: str) -> Any:
        """Return a LoRA adapter's handle. It is loaded on first use, and freed with the weights."""
        if key not in self._loras:
            take_errors()
            if not (adapter := lib.llama_adapter_lora_init(self.handle, os.fsencode(path))):
                raise ModelInvalidRequestError(
                    f"llama.cpp cannot use {path} as a LoRA of this model ({take_errors()}). "
                    "Give an adapter for it that convert_lora_to_gguf.py has written."
                )
            self._loras[key] = adapter
        return self._loras[key]

    def tokenize(self, text: bytes, *, as_document: bool = False) -> list[int]:
        """Tokenize a text. `as_document` adds BOS and EOS, and reads control tokens as text."""
        return self._tokenize(text, as_document, not as_document)

    def literal(self, text: str) -> list[int]:
        """Tokenize a text without recognising control tokens or adding any."""
        return self._tokenize(text.encode(), False, False)

    def pair_markers(self) -> tuple[list[int], list[int], list[int]]:
        """Return the tokens before, between and after the two texts of a cross-encoder's input."""
        vocab, separator = self.vocab, lib.llama_vocab_sep(self.vocab)
        end = self.eos if self.eos >= 0 else separator
        closing = [end] if lib.llama_vocab_get_add_eos(vocab) else []
        between = [separator] if lib.llama_vocab_get_add_sep(vocab) else []
        return [self.bos] if self.adds_bos else [], closing + between, closing

    def _tokenize(self, text: bytes, adds_ends: bool, reads_controls: bool) -> list[int]:
        splits_by_regex = lib.llama_vocab_type(self.vocab) == lib.LLAMA_VOCAB_TYPE_BPE
        if not (splits_by_regex and (runs := long_runs(text.decode()))):
            return self._tokenize_whole(text, adds_ends, reads_controls)

        def tokenize(part: str) -> list[int]:
            return self._tokenize_whole(part.encode(), False, reads_controls)

        ends, opening = self._tokenize_whole(b"", adds_ends, False), adds_ends and self.adds_bos
        tokens = tokenize_in_windows(text.decode(), runs, tokenize, self._piece)
        return ends[:opening] + tokens + ends[opening:]

    def _piece(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(1 << 14)
        size = lib.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, True)
        return ctypes.string_at(buffer, size)

    def _tokenize_whole(self, text: bytes, *flags: bool) -> list[int]:
        # Room for the worst case: a token for each byte, and an added space before each part.
        ids = (lib.llama_token * (2 * len(text) + 8))()
        count = lib.llama_tokenize(self.vocab, text, len(text), ids, len(ids), *flags)
        if count < 0:
            ids = (lib.llama_token * -count)()
            count = lib.llama_tokenize(self.vocab, text, len(text), ids, len(ids), *flags)
        return list(ids[:count])

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(1 << 14)
        spell, vocab, size = lib.llama_token_to_piece, self.vocab, len(buffer)
        view = memoryview(buffer)
        return [bytes(view[: spell(vocab, t, buffer, size, 0, True)]) for t in range(self.n_vocab)]

    def token_kinds(self) -> tuple[set[int], set[int], set[int]]:
        """Return the ids of the control, the user-defined and the end-of-generation tokens."""
        control = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        attributes = [lib.llama_vocab_get_attr(self.vocab, t) for t in range(self.n_vocab)]
        controls = {t for t, a in enumerate(attributes) if a & control}
        defined = {t for t, a in enumerate(attributes) if a & lib.LLAMA_TOKEN_ATTR_USER_DEFINED}
        candidates = controls | defined | {max(0, self.eos)}
        return controls, defined, {t for t in candidates if lib.llama_vocab_is_eog(self.vocab, t)}


def _load_failure(path: Path, reason: str) -> ModelInvalidRequestError:
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        advice = (
            f"llama-cpp-python {RELEASE} does not know this architecture: upgrade it, "
            "or run the original checkpoint with ChatHuggingFace."
        )
    elif "alloc" in reason:
        advice = "Memory ran out: lower `n_gpu_layers`, or choose a smaller quantisation."
    else:
        advice = "If the file is cut short or damaged, download it again."
    return ModelInvalidRequestError(f"llama.cpp cannot load {path} ({reason}). {advice}")
