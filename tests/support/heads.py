"""Random-weight GGUF models with multi-token heads, on a vocabulary of bytes.

They are written directly, since transformers builds none of these heads.
"""

import zlib

import numpy as np
from gguf import GGUFWriter, TokenType

WIDTH, HEADS, HEAD_SIZE, INNER, LAYERS = 32, 2, 32, 32, 2
VOCABULARY = 259
FIRST_BYTE = 3
_PRINTABLE = np.isin(np.arange(VOCABULARY) - FIRST_BYTE, range(33, 127))
_ATTENTION = HEADS * HEAD_SIZE
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_KEYS = {
    "block_count": LAYERS + 1,
    "nextn_predict_layers": 1,
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": HEAD_SIZE,
}
_ENDS = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,), "output": (VOCABULARY, WIDTH)}
_NORMS = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)}
_KV = {"attn_k": (HEAD_SIZE, WIDTH), "attn_v": (HEAD_SIZE, WIDTH)}
_QK_NORMS = {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
_NEXTN = {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}


def _queries(width=WIDTH, gated=False):
    return {"attn_q": (_ATTENTION * (1 + gated), width), "attn_output": (width, _ATTENTION)}


def _feed_forward(suffix="", experts=(), width=WIDTH):
    up, down = (*experts, INNER, width), (*experts, width, INNER)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def _blocks(*layers):
    return {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}


def _qwen():
    """A recurrent layer, an attention layer and a head."""
    keys = {"full_attention_interval": 2, "rope.dimension_sections": [6, 5, 5, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 32, "ssm.state_size": 16}
    keys |= {"ssm.time_step_rank": 2, "ssm.group_count": 2}
    recurrent = {"attn_qkv": (96, WIDTH), "attn_gate": (32, WIDTH), "ssm_conv1d": (96, 4)}
    recurrent |= {"ssm_dt.bias": (2,), "ssm_a": (2,), "ssm_norm": (16,), "ssm_out": (WIDTH, 32)}
    recurrent |= {"ssm_beta": (2, WIDTH), "ssm_alpha": (2, WIDTH)} | _NORMS | _feed_forward()
    full = _NORMS | _queries(gated=True) | _KV | _QK_NORMS | _feed_forward()
    return _KEYS | keys, _ENDS | _blocks(recurrent, full, full | _NEXTN)


def _glm():
    keys = {"expert_count": 2, "expert_used_count": 2, "expert_shared_count": 1}
    keys |= {"expert_feed_forward_length": INNER, "leading_dense_block_count": LAYERS}
    attention = _NORMS | _queries() | _KV
    experts = {"ffn_gate_inp": (2, WIDTH), "exp_probs_b.bias": (2,)}
    experts |= _feed_forward("_exps", (2,)) | _feed_forward("_shexp")
    dense = attention | _feed_forward()
    return _KEYS | keys, _ENDS | _blocks(dense, dense, attention | experts | _NEXTN)


def _dense_glm():
    """llama.cpp loads this family, and has no code for its head."""
    layer = _NORMS | _queries() | _KV | {"ffn_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    layer |= {"ffn_up": (2 * INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    return _KEYS, _ENDS | _blocks(layer, layer, layer | _NEXTN)


_GEMMA = _KEYS | {
    "block_count": LAYERS,
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False],
    "attention.key_length_swa": HEAD_SIZE,
    "attention.value_length_swa": HEAD_SIZE,
    "rope.dimension_count_swa": HEAD_SIZE,
}


def _gemma_layer(width):
    norms = dict.fromkeys(("ffn_norm", "post_ffw_norm", *_NORMS), (width,))
    return norms | {"attn_q_norm": (HEAD_SIZE,)} | _queries(width) | _feed_forward(width=width)


def _gemma():
    keys = {"nextn_predict_layers": 0, "embedding_length_per_layer_input": 0}
    keys |= {"final_logit_softcapping": 0.0}
    layer = _gemma_layer(WIDTH) | _KV | _QK_NORMS
    return _GEMMA | keys, _ENDS | {"rope_freqs": (HEAD_SIZE // 2,)} | _blocks(layer, layer)


def _gemma_head(width=2 * WIDTH):
    """It has no keys or values of its own."""
    keys = {"nextn_predict_layers": LAYERS, "embedding_length": width}
    layer = _gemma_layer(width) | {"layer_output_scale": (1,)}
    ends = {"token_embd": (VOCABULARY, width), "output_norm": (width,)}
    ends |= {"nextn.pre_projection": (width, 2 * WIDTH), "nextn.post_projection": (WIDTH, width)}
    ends |= {"rope_freqs": (HEAD_SIZE // 2,)}
    return _GEMMA | keys | {"embedding_length_out": WIDTH}, ends | _blocks(layer, layer)


_FAMILIES = {
    "qwen35": _qwen,
    "glm4moe": _glm,
    "glm4": _dense_glm,
    "gemma4": _gemma,
    "gemma4-assistant": _gemma_head,
}


def random_weights(architecture):
    """Return a model's tensors by name, less the suffix ".weight". Each call gives the same."""

    def values(name, shape):
        random = np.random.default_rng(zlib.crc32(f"{architecture} {name}".encode()))
        if name.endswith("ssm_a"):
            return np.full(shape, -0.1)
        if len(shape) == 1:
            # Wide logits make the model and its head sure of their tokens.
            return random.uniform(0.8, 1.2, shape) * (30 if name == "output_norm" else 1)
        matrix = random.normal(0, shape[-1] ** -0.5, shape)
        # Replies are printable, so that they can be part of the next prompt.
        return matrix * _PRINTABLE[:, None] if name == "output" else matrix

    shapes = _FAMILIES[architecture]()[1]
    return {name: values(name, shape).astype(np.float32) for name, shape in shapes.items()}


def without_head(tensors):
    return {name: t for name, t in tensors.items() if not name.startswith(f"blk.{LAYERS}.")}


def only_head(tensors):
    trunk = tuple(f"blk.{layer}." for layer in range(LAYERS))
    return {name: t for name, t in tensors.items() if not name.startswith(trunk)}


def write_gguf(path, architecture, tensors=None):
    writer = GGUFWriter(path, architecture)
    for key, value in _FAMILIES[architecture]()[0].items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_types([TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_TEMPLATE)
    for name, tensor in (tensors or random_weights(architecture)).items():
        writer.add_tensor(name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def alphabet_weights(architecture):
    """Return a model that recites the alphabet, and a head that does so from hidden rows alone.

    The layers add nothing, so a hidden row is the unit vector of its token's letter. The head
    ignores its token, and moves the row that it gets one letter on.
    """
    tensors = random_weights(architecture)
    for name, tensor in tensors.items():
        if any(part in name for part in ("attn_output", "ssm_out", "ffn_down")):
            tensor[:] = 0
    width = tensors["token_embd"].shape[1]
    letters = np.zeros((VOCABULARY, width), np.float32)
    letters[FIRST_BYTE + ord("a") + np.arange(26), np.arange(26)] = 1
    next_letter = np.roll(letters, 1, axis=0)
    from_hidden = np.eye(width, 2 * WIDTH, WIDTH - 1, np.float32)
    from_hidden[0] = 0
    if architecture == "gemma4-assistant":  # Its embeddings are its output layer.
        back = np.eye(WIDTH, width, dtype=np.float32)
        own = {"nextn.pre_projection": from_hidden, "nextn.post_projection": back}
        return tensors | own | {"token_embd": next_letter}
    own = {name: from_hidden for name in tensors if name.endswith("eh_proj")}
    return tensors | own | {"token_embd": letters, "output": next_letter}


def model_with_head(folder, architecture, weights=random_weights, *, side_file=False):
    """Write a model and its head into `folder`, and return the model's path."""
    path, side = folder / "m-F32.gguf", folder / "mtp-m-F32.gguf"
    tensors = weights(architecture)
    if architecture == "gemma4":
        write_gguf(side, "gemma4-assistant", weights("gemma4-assistant"))
    elif side_file:
        write_gguf(side, architecture, only_head(tensors))
        tensors = without_head(tensors)
    return write_gguf(path, architecture, tensors)
