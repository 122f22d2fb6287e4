"""Checks that the installed llama.cpp has the C functions and fields that we use."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping

import llama_cpp as lib

from . import ggml

OLDEST = "0.3.36"
FUNCTIONS = """
    adapter_lora_init backend_init batch_ext_add_token batch_ext_clear batch_ext_free batch_ext_init
    batch_ext_set_output_embd batch_ext_set_output_logits batch_ext_set_pos context_default_params
    free get_embeddings_seq get_logits_ith get_memory init_from_model log_set max_devices
    memory_clear memory_seq_cp memory_seq_pos_min memory_seq_rm model_default_params model_free
    model_get_vocab model_has_encoder model_is_diffusion model_is_hybrid model_is_recurrent
    model_load_from_file model_n_cls_out model_n_embd_out model_n_layer model_n_params model_n_swa
    n_batch n_rs_seq n_ubatch print_system_info process sampler_accept sampler_apply
    sampler_chain_add sampler_chain_default_params sampler_chain_init sampler_free sampler_init_dist
    sampler_init_min_p sampler_init_temp sampler_init_top_p sampler_init_typical set_adapters_lora
    state_seq_get_data_ext state_seq_get_size_ext state_seq_set_data_ext synchronize token_to_piece
    tokenize vocab_bos vocab_eos vocab_get_add_bos vocab_get_add_eos vocab_get_add_sep
    vocab_get_attr vocab_get_text vocab_is_eog vocab_n_tokens vocab_sep vocab_type
"""
HEAD_FUNCTIONS = """
    batch_ext_set_embd_state get_ctx_other get_embeddings_nextn_ith set_embeddings_nextn
"""
# ctypes silently accepts an assignment to a field that no longer exists.
_FIELDS = {
    "llama_model_params": "load_mode no_alloc tensor_buft_overrides use_extra_bufts",
    "llama_context_params": "flash_attn_type kv_unified n_outputs_max n_rs_seq swa_full",
}
# Defaults on both sides of the fields that come and go. A struct that has moved reads otherwise.
_DEFAULTS: dict[str, dict[str, object]] = {
    "model": {"n_gpu_layers": -1, "split_mode": 1, "vocab_only": False, "use_extra_bufts": True},
    "context": {"n_seq_max": 1, "yarn_ext_factor": -1, "type_k": 1, "type_v": 1}
    | {"embeddings": False, "offload_kqv": True, "op_offload": True},
}
_POINTERS = (ctypes.c_void_p, ctypes._Pointer)
_OTHER_LIBRARY = "LLAMA_CPP_LIB_PATH"


class _AnyStruct(ctypes.Structure):
    """Room for a returned struct, which may be larger than the binding declares."""

    _fields_ = (("words", ctypes.c_uint64 * 256),)


def check_interface() -> None:
    if missing := _missing(FUNCTIONS, _FIELDS):
        raise ImportError(
            f"llama-cpp-python {lib.__version__} lacks {', '.join(missing)}. If it is older than "
            f"{OLDEST}, upgrade it. If it is newer, upgrade langchain-localllm.",
            name="llama_cpp",
        )
    if _OTHER_LIBRARY in os.environ:
        _check_other_library()


def check_head_interface() -> None:
    """Check what only a multi-token head needs, so that other models load without it."""
    fields = {"llama_model_params": "load_mtp", "llama_context_params": "ctx_other ctx_type"}
    if missing := _missing(HEAD_FUNCTIONS, fields):
        raise ImportError(
            f"llama-cpp-python {lib.__version__} lacks {', '.join(missing)}, which a multi-token "
            "head needs. Upgrade it, or leave `draft_model` unset.",
            name="llama_cpp",
        )


def _missing(functions: str, fields_by_struct: Mapping[str, str]) -> list[str]:
    missing = [f"llama_{name}" for name in functions.split() if not hasattr(lib, f"llama_{name}")]
    for structure, fields in fields_by_struct.items():
        kind = getattr(lib, structure, None)
        missing += [f"{structure}.{name}" for name in fields.split() if not hasattr(kind, name)]
    return missing


def _check_other_library() -> None:
    """Refuse a library of the user's own that the binding would misread."""
    found, own = _library_version(), _bundled_version()
    if own and _series(found) != _series(own):
        fault = f"is written for llama.cpp {own}"
    elif moved := _moved_structs():  # Builds between two releases share a version.
        fault = f"lays out {' and '.join(moved)} differently"
    else:
        return
    raise ImportError(
        f"{_OTHER_LIBRARY} names llama.cpp {found} in {ggml.FOLDER}, but llama-cpp-python "
        f"{lib.__version__} {fault}. Unset it, or build the llama.cpp commit that this release's "
        "changelog names.",
        name="llama_cpp",
    )


def _library_version() -> str:
    return str(ggml.function("llama", "llama_version", ctypes.c_char_p)().decode())


def _bundled_version() -> str:
    """Ask a child process, as two releases cannot share one. Return "" if none is bundled."""
    script = "import llama_cpp; print(llama_cpp.llama_version().decode())"
    environment = {name: value for name, value in os.environ.items() if name != _OTHER_LIBRARY}
    command = [sys.executable, "-P", "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()


def _series(version: str) -> list[str]:
    """Return the part of a semantic version that changes when the interface breaks."""
    numbers = version.split(".")
    return numbers[:2] if numbers[0] == "0" else numbers[:1]


def _moved_structs() -> list[str]:
    """Name the structs whose known defaults and null pointers are not where the binding expects.

    Past the end of a shorter struct lies old stack memory, where almost any byte reads as True.
    So bytes are compared, not values.
    """
    moved = []
    for kind, defaults in _DEFAULTS.items():
        struct = getattr(lib, name := f"llama_{kind}_params")
        found = bytes(ggml.function("llama", f"llama_{kind}_default_params", _AnyStruct)())
        expected = bytes(struct(**defaults))
        pointers = [field for field, of in struct._fields_ if issubclass(of, _POINTERS)]
        fields = [getattr(struct, field) for field in (*defaults, *pointers)]
        places = [slice(field.offset, field.offset + field.size) for field in fields]
        if any(found[place] != expected[place] for place in places):
            moved.append(name)
    return moved
