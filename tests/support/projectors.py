"""Projector files written by hand, with the shapes that decide sizes and random weights."""

import numpy as np
from gguf import GGUFValueType, GGUFWriter


def _write(path, kind, keys, tensors):
    writer, random = GGUFWriter(path, "clip"), np.random.default_rng(0)
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.has_vision_encoder", True)
    usual = {"attention.layer_norm_epsilon": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for key, value in {**usual, "projection_dim": 64, **keys}.items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"clip.vision.{key}", value, value_type)
    for name, shape in tensors.items():
        writer.add_tensor(name, random.standard_normal(shape, np.float32) / 10)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def gemma4(path):
    """It fits the tiny models, and reads a picture in up to 1,120 non-causal tokens."""
    keys = {"embedding_length": 16, "feed_forward_length": 0, "block_count": 0}
    keys |= {"attention.head_count": 1, "image_size": 224, "patch_size": 16}
    patch = 3 * 48 * 48
    tensors = {"v.patch_embd.weight": (16, patch), "v.patch_embd.bias": (16,)}
    tensors |= {"v.position_embd.weight": (2, 1120, 16), "mm.input_projection.weight": (64, 16)}
    for number, width in enumerate((patch, 16, 16), 1):
        tensors |= {f"v.patch_norm.{number}.{part}": (width,) for part in ("weight", "bias")}
    return _write(path, "gemma4uv", keys, tensors)


def qwen_vl(path, *, windowed):
    """Two layers as wide as Qwen2-VL's, or as Qwen2.5-VL's with their attention windows."""
    width, inner = 1280, 3420 if windowed else 5120
    keys = {"embedding_length": width, "feed_forward_length": inner, "block_count": 2}
    keys |= {"attention.head_count": 16, "image_size": 560, "patch_size": 14}
    keys |= {"n_wa_pattern": 2} if windowed else {}
    layer = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {
        "ln1": (width,),
        "ln2": (width,),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    layer |= {"ffn_gate": (inner, width)} if windowed else {}
    parts = {f"v.blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    parts |= {"v.post_ln": (width,), "mm.0": (64, 4 * width), "mm.2": (64, 64)}
    tensors = {f"{name}.weight": shape for name, shape in parts.items()}
    tensors |= {f"{name}.bias": shape[:1] for name, shape in parts.items()}
    tensors |= {f"v.patch_embd.weight{end}": (width, 3, 14, 14) for end in ("", ".1")}
    return _write(path, "qwen2.5vl_merger" if windowed else "qwen2vl_merger", keys, tensors)
