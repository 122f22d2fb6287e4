"""distilgpt2 in the GGML format that ctransformers reads."""

import json
import struct

from safetensors.numpy import load_file

from tests.support.models import NO_TEMPLATE, checkpoint, made_once

_MAGIC = 0x67676D6C
_FLOAT32 = 0


def gpt2_ggml():
    return made_once("distilgpt2-ggml.bin", _write)


def byte_of_character():
    """GPT-2's vocabulary writes each byte as a printable character."""
    printable = [b for b in range(256) if chr(b).isprintable() and chr(b) != " "]
    others = [b for b in range(256) if b not in printable]
    return {**{chr(b): b for b in printable}, **{chr(256 + n): b for n, b in enumerate(others)}}


def _write(path):
    folder = checkpoint(NO_TEMPLATE)
    config = json.loads((folder / "config.json").read_bytes())
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    sizes = [config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")]
    bytes_ = byte_of_character()
    with path.open("wb") as file:
        file.write(_integers(_MAGIC, *sizes, _FLOAT32, len(vocabulary)))
        for token in sorted(vocabulary, key=vocabulary.get):
            file.write(_integers(len(token)) + bytes(bytes_[character] for character in token))
        for name, tensor in load_file(folder / "model.safetensors").items():
            if name.endswith(".attn.bias"):  # The causal mask.
                continue
            name = _ggml_name(name)
            tensor = tensor.T if name.endswith("/w") else tensor
            file.write(_integers(tensor.ndim, len(name), _FLOAT32, *reversed(tensor.shape)))
            file.write(name.encode() + tensor.tobytes())


def _ggml_name(name):
    *parts, kind = name.removeprefix("transformer.").replace("h.", "h", 1).split(".")
    if parts[0] not in ("wte", "wpe"):
        parts.append("b" if kind == "bias" else "g" if parts[-1].startswith("ln_") else "w")
    return "/".join(["model", *parts])


def _integers(*values):
    return struct.pack(f"<{len(values)}i", *values)
