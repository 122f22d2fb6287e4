"""GGUF files with the metadata and tensor table of large models, and a hole for the weights."""

import math

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, GGUFWriter


def _attention(width, heads, kv_heads, size):
    return {
        "attn_norm": [width],
        "attn_q": [width, heads * size],
        "attn_k": [width, kv_heads * size],
        "attn_v": [width, kv_heads * size],
        "attn_output": [heads * size, width],
    }


def _feed_forward(width, inner, suffix="", *experts):
    up, down = [width, inner, *experts], [inner, width, *experts]
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def _experts(width, inner, count):
    return {"ffn_gate_inp": [width, count], **_feed_forward(width, inner, "_exps", count)}


def _keys(layers, width, heads, kv_heads, size, vocabulary):
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": 4 * width,
        "vocab_size": vocabulary,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _expert_keys(count, used, inner):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def _llama_8b():
    layer = {**_attention(4096, 32, 8, 128), "ffn_norm": [4096], **_feed_forward(4096, 14336)}
    keys = {**_keys(32, 4096, 32, 8, 128, 128256), "feed_forward_length": 14336}
    return "llama", keys, [layer] * 32, {"output": [4096, 128256]}


def _gpt_oss_20b():
    keys = {**_keys(24, 2880, 64, 8, 64, 201088), **_expert_keys(32, 4, 2880)}
    layer = {
        **_attention(2880, 64, 8, 64),
        **_experts(2880, 2880, 32),
        "post_attention_norm": [2880],
        "attn_sinks": [64],
        "attn_output.bias": [2880],
        **{f"ffn_{name}_exps.bias": [2880, 32] for name in ("gate", "up", "down")},
        "ffn_gate_inp.bias": [32],
    }
    keys["attention.sliding_window"] = 128
    return "gpt-oss", keys, [layer] * 24, {"output": [2880, 201088]}


def _qwen3_30b_a3b():
    keys = {**_keys(48, 2048, 32, 4, 128, 151936), **_expert_keys(128, 8, 768)}
    norms = {"attn_q_norm": [128], "attn_k_norm": [128], "ffn_norm": [2048]}
    layer = {**_attention(2048, 32, 4, 128), **norms, **_experts(2048, 768, 128)}
    return "qwen3moe", keys, [layer] * 48, {"output": [2048, 151936]}


def _gemma4_e4b():
    slides = [(index + 1) % 6 != 0 for index in range(42)]
    keys = {
        **_keys(42, 2560, 8, 2, 512, 262144),
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 18,
        "embedding_length_per_layer_input": 256,
    }
    norms = ("post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    layers = [
        {
            **_attention(2560, 8, 2, size),
            **_feed_forward(2560, 10240),
            **{name: [2560] for name in norms},
            "attn_q_norm": [size],
            "attn_k_norm": [size],
            "inp_gate": [2560, 256],
            "proj": [256, 2560],
        }
        for size in (256 if sliding else 512 for sliding in slides)
    ]
    others = {
        "per_layer_token_embd": [256 * 42, 262144],
        "per_layer_model_proj": [2560, 256 * 42],
        "per_layer_proj_norm": [256],
        "rope_freqs": [256],
    }
    return "gemma4", keys, layers, others


def _deepseek_v2_lite():
    keys = {
        **_keys(27, 2048, 16, 1, 576, 102400),
        **_expert_keys(64, 6, 1408),
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "attention.value_length": 512,
        "attention.kv_lora_rank": 512,
        "rope.dimension_count": 64,
        "expert_shared_count": 2,
    }
    layer = {
        "attn_norm": [2048],
        "attn_kv_a_norm": [512],
        "ffn_norm": [2048],
        "attn_q": [2048, 16 * 192],
        "attn_kv_a_mqa": [2048, 576],
        "attn_output": [2048, 2048],
        "attn_k_b": [128, 512, 16],
        "attn_v_b": [512, 128, 16],
        **_experts(2048, 1408, 64),
        **_feed_forward(2048, 2 * 1408, "_shexp"),
    }
    return "deepseek2", keys, [layer] * 27, {"output": [2048, 102400]}


SHAPES = {
    "llama-8b": _llama_8b,
    "gpt-oss-20b": _gpt_oss_20b,
    "qwen3-30b-a3b": _qwen3_30b_a3b,
    "gemma4-e4b": _gemma4_e4b,
    "deepseek-v2-lite": _deepseek_v2_lite,
}


def hollow_gguf(name, folder):
    """Its matrices are Q4_0. The file is sparse, so it takes next to no disk."""
    architecture, keys, layers, others = SHAPES[name]()
    writer = GGUFWriter(path := folder / f"{name}.gguf", architecture)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    width = keys["embedding_length"]
    tensors = {"token_embd": [width, keys["vocab_size"]], "output_norm": [width], **others}
    tensors |= {f"blk.{i}.{n}": shape for i, own in enumerate(layers) for n, shape in own.items()}
    total = 0
    for tensor, shape in tensors.items():
        is_bias = tensor.endswith(".bias")
        kind = GGMLQuantizationType["F32" if is_bias or len(shape) == 1 else "Q4_0"]
        block, block_bytes = GGML_QUANT_SIZES[kind]
        total += (size := math.prod(shape) // block * block_bytes) + 32
        full = tensor if is_bias else f"{tensor}.weight"
        writer.add_tensor_info(full, shape[::-1], np.dtype(np.float32), size, kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + total)
    return path
