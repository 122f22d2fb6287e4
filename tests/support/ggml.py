"""distilgpt2 in the GGML format that ctransformers reads."""

import json
import re
import struct
from functools import partial

import numpy as np
from safetensors.numpy import load_file

from tests.support.models import NO_TEMPLATE, checkpoint, made_once

_MAGIC = 0x67676D6C
_FLOAT32 = 0


def gpt2_ggml(layers=6):
    """With fewer than its six layers, it is another model."""
    name = "distilgpt2-ggml.bin" if layers == 6 else f"distilgpt2-{layers}-layers.bin"
    return made_once(name, partial(_write, layers))


def byte_of_character():
    """GPT-2's vocabulary writes each byte as a printable character."""
    printable = [b for b in range(256) if chr(b).isprintable() and chr(b) != " "]
    others = [b for b in range(256) if b not in printable]
    return {**{chr(b): b for b in printable}, **{chr(256 + n): b for n, b in enumerate(others)}}


def _write(layers, path):
    folder = checkpoint(NO_TEMPLATE)
    config = json.loads((folder / "config.json").read_bytes()) | {"n_layer": layers}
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
            if (layer := re.search(r"\bh\.(\d+)", name)) and int(layer[1]) >= layers:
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


def llama_of_2023():
    """A random-weight Llama in the last GGML format, which is a kind that ctransformers embeds."""
    return made_once("tiny-llama-ggjt.bin", _write_llama)


def _write_llama(path):
    width, hidden, layers = 64, 192, 26  # The engine knows a model's size by its layers.
    pieces = [b"<unk>", b"", b"", *(bytes([byte]) for byte in range(256))]
    shapes = {"tok_embeddings": (len(pieces), width), "norm": (width,)}
    shapes["output"] = len(pieces), width
    for n in range(layers):
        shapes |= {f"layers.{n}.attention.w{kind}": (width, width) for kind in "qkvo"}
        shapes |= {f"layers.{n}.{kind}_norm": (width,) for kind in ("attention", "ffn")}
        shapes |= {f"layers.{n}.feed_forward.w{kind}": (hidden, width) for kind in "13"}
        shapes[f"layers.{n}.feed_forward.w2"] = width, hidden
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(_integers(0x67676A74, 3, len(pieces), width, 32, 2, layers, 32, _FLOAT32))
        for piece in pieces:
            file.write(_integers(len(piece)) + piece + struct.pack("<f", 0))
        for stem, shape in shapes.items():
            name = f"{stem}.weight".encode()
            file.write(_integers(len(shape), len(name), _FLOAT32, *reversed(shape)) + name)
            file.write(bytes(-file.tell() % 32))
            file.write(random.normal(len(shape) == 1, 0.1, shape).astype(np.float32).tobytes())
