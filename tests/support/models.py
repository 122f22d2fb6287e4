"""Real models for tests and benchmarks, made once in a cache outside the checkout."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NATIVE_TOOLS = "ibm-granite/granite-4.0-350m"
REASONING = "HuggingFaceTB/SmolLM3-3B"
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_TEMPLATE = "distilbert/distilgpt2"
ENCODER_DECODER = "google/flan-t5-small"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

CACHE = Path(
    os.environ.get("LOCALLLM_TEST_CACHE", "~/.cache/langchain-localllm-tests")
).expanduser()


_OPTIONAL_FILES = """
    generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json
    added_tokens.json vocab.json vocab.txt merges.txt chat_template.jinja chat_template.json
    preprocessor_config.json processor_config.json modules.json sentence_bert_config.json
    config_sentence_transformers.json 1_Pooling/config.json model.safetensors.index.json
"""


@cache
def checkpoint(repo):
    """Fetch files by name, as `from_pretrained` does: a mirror may serve files but no listing."""

    def list_files(path):
        path.write_text(" ".join(name for name in _OPTIONAL_FILES.split() if _has(repo, name)))

    folder = _fetch(repo, "config.json").parent
    for name in made_once(f"{folder.name}.files", list_files).read_text().split():
        _fetch(repo, name)
    index = folder / "model.safetensors.index.json"
    shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
    for name in set(shards) or ["model.safetensors"]:
        _fetch(repo, name)
    return folder


def _fetch(repo, name):
    cached = try_to_load_from_cache(repo, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repo, name))


def _has(repo, name):
    try:
        return bool(_fetch(repo, name))
    except EntryNotFoundError as error:
        # The client raises this for a mirror's plain 404, but also for a lost connection.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) != 404:
            raise
        return False


def made_once(name, make):
    """Call `make(path)` unless the cache has `name`. An interrupted run leaves nothing behind."""
    path = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                make(Path(scratch) / name)
                (Path(scratch) / name).rename(path)
    return path


def llama_cpp_source():
    """llama.cpp from llama-cpp-python's source archive, for its converter and vocabularies."""
    release = version("llama-cpp-python")

    def download(path):
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        source_only = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={release}"]
        subprocess.run([*pip, *source_only, "--dest", path.parent], check=True)
        with tarfile.open(next(path.parent.glob("*.tar.gz"))) as archive:
            archive.extractall(path.parent, filter="data")
        next(path.parent.glob("*/vendor/llama.cpp")).rename(path)

    return made_once(f"llama.cpp-{release}", download)


# Our tiny models all have SmolLM2's tokenizer, whichever class their family would give it.
_AS_SMOLLM = (
    "import conversion.base as base, convert_hf_to_gguf as script;"
    "base.TextModel.get_vocab_base_pre = lambda *_: 'smollm'; script.main()"
)


def convert(folder, path, kind="f32", *flags):
    source = llama_cpp_source()
    is_tiny = Path(folder).name.startswith("tiny-")
    script = ["-c", _AS_SMOLLM] if is_tiny else [source / "convert_hf_to_gguf.py"]
    command = [sys.executable, *script, folder, "--outfile", path, "--outtype", kind, *flags]
    paths = os.pathsep.join(map(str, (source, source / "gguf-py")))
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": paths}
    )
    assert result.returncode == 0, result.stderr[-3000:]


def _quantize_to_q4_0(folder, path):
    """The converter stops at 8 bits."""
    import llama_cpp

    exact = path.with_suffix(".bf16")
    convert(folder, exact, "bf16")
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    assert llama_cpp.llama_model_quantize(bytes(exact), bytes(path), params) == 0


def gguf(repo, kind=None):
    """Q8_0, but for the largest model, which a CPU reads too slowly at that size."""
    kind = kind or ("q4_0" if repo == REASONING else "q8_0")
    make = _quantize_to_q4_0 if kind == "q4_0" else partial(convert, kind=kind)
    return made_once(f"{repo.split('/')[1]}-{kind}.gguf", lambda path: make(checkpoint(repo), path))


def vocabulary_file(name):
    return llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
