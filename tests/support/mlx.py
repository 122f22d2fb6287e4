"""MLX for the tests: its checkpoints, and matrix products that are fast enough for real weights."""

import ctypes
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from tests.support.models import checkpoint, made_once


def speed_up_cpu_build():
    """Call this before MLX is imported.

    MLX's CPU wheel for Linux bundles the reference BLAS. PyTorch's library exports an optimised
    `sgemm`, which the dynamic linker prefers once it is loaded globally.
    """
    if sys.platform == "linux":
        os.environ["MLX_DISABLE_COMPILE"] = "1"  # On a CPU, it would run g++ for each function.
        library = Path(find_spec("torch").origin).with_name("lib") / "libtorch_cpu.so"
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def tiny_options(family):
    """The load options of a random-weight model, as transformers saved it."""
    from tests.support.tiny import tiny_checkpoint

    # LFM2's own checkpoints have this field, which mlx-lm needs and transformers does not write.
    missing = {"block_dim": 64} if family == "lfm2" else {}
    return {"model": tiny_checkpoint(family), "dtype": "float32", "model_kwargs": missing}


def tiny_mlx_checkpoint(family):
    """A random-weight model that MLX loads without any option."""

    def make(path):
        options = tiny_options(family)
        config = shutil.copytree(options["model"], path) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | options["model_kwargs"]))

    return made_once(f"tiny-{family}-mlx", make)


def mlx_checkpoint(repo, bits=None):
    """The checkpoint as `mlx_lm.convert` writes it. Quantised, it computes in float32."""

    def make(path):
        from mlx_lm import convert

        quantised = {"quantize": True, "q_bits": bits, "dtype": "float32"} if bits else {}
        with redirect_stdout(None):
            convert(str(checkpoint(repo)), str(path), **quantised)

    return made_once(f"{repo.split('/')[1]}-mlx{bits or ''}", make)
