"""Llama's forward pass over a bfloat16 checkpoint with tied embeddings."""

import json

import numpy as np
import safetensors

from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import SchedulerConfig


class NumpyLlama:
    config = SchedulerConfig(16, 24, 512, 128, prefix_cache_bytes=1 << 28)

    def __init__(self, folder):
        self.sizes = json.loads((folder / "config.json").read_bytes())
        self._weights = {
            name.removeprefix("model.").removesuffix(".weight"): _float32(**tensor)
            for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes())
        }
        self._width = self.sizes["hidden_size"] // self.sizes["num_attention_heads"]
        self._slots = {}  # For each layer, keys and values as (2, heads, tokens, width).

    def prepare(self, request):
        return Sampler(request)

    def forward(self, batch):
        weights, ends = self._weights, np.cumsum([len(entry.tokens) for entry in batch])
        x = weights["embed_tokens"][[token for entry in batch for token in entry.tokens]]
        for layer in range(self.sizes["num_hidden_layers"]):

            def linear(name, inputs, layer=layer):
                return inputs @ weights[f"layers.{layer}.{name}_proj"].T

            h = self._norm(x, f"layers.{layer}.input_layernorm")
            qkv = [np.split(linear(f"self_attn.{name}", h), ends[:-1]) for name in "qkv"]
            mixed = [self._attend(layer, *own) for own in zip(batch, *qkv, strict=True)]
            x = x + linear("self_attn.o", np.concatenate(mixed))
            h = self._norm(x, f"layers.{layer}.post_attention_layernorm")
            gate = linear("mlp.gate", h) / 2
            x = x + linear("mlp.down", gate * (1 + np.tanh(gate)) * linear("mlp.up", h))
        logits = iter(self._norm(x[ends - 1], "norm") @ weights["embed_tokens"].T)
        return [[next(logits)][: entry.rows] for entry in batch]

    def can_resume(self, slot, length):
        return True

    def fork(self, source, target, length):
        self._slots[target] = {n: kv[:, :, :length] for n, kv in self._slots[source].items()}

    def rewind(self, slot, length):
        self.fork(slot, slot, length)

    def size_of(self, slot):
        return sum(kv.nbytes for kv in self._slots[slot].values())

    def release(self, slot):
        self._slots.pop(slot, None)

    def close(self):
        del self._weights

    def _norm(self, x, name):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self.sizes["rms_norm_eps"])
        return x / size * self._weights[name]

    def _attend(self, layer, entry, *qkv):
        count, width = len(entry.tokens), self._width
        q, k, v = (x.reshape(count, -1, width).swapaxes(0, 1) for x in qkv)
        positions = np.arange(entry.position, entry.position + count)
        cache, new = self._slots.setdefault(entry.slot, {}), np.stack([self._rope(k, positions), v])
        k, v = cache[layer] = np.concatenate([cache[layer], new], 2) if entry.position else new
        q = self._rope(q, positions).reshape(len(k), -1, count, width)
        scores = q @ k[:, None].swapaxes(2, 3) / width**0.5
        scores[..., positions[:, None] < np.arange(k.shape[1])] = -np.inf
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v[:, None]
        return mixed.reshape(-1, count, width).swapaxes(0, 1).reshape(count, -1)

    def _rope(self, x, positions):
        speeds = self.sizes["rope_theta"] ** -np.linspace(0, 1, self._width // 2, endpoint=False)
        angles = np.outer(positions, speeds).astype(np.float32)
        (a, b), cos, sin = np.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _float32(data, shape, dtype):
    assert dtype == "BF16"
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
