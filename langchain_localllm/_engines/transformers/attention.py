"""Grouped-query attention for a few tokens at once, without copying the KV cache.

Given a mask and several tokens, transformers repeats all keys and values for each query head
that shares them. Drafts, forced tokens and the ends of prompts would pay that at every pass.
"""

import threading
from contextlib import ContextDecorator
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# Only these: some models branch on the name "sdpa", and would lose that code under another name.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "lfm2")
_NAME = "localllm_sdpa"
# With more tokens, repeating the mask costs about as much as repeating the cache.
_MAX_TOKENS = 64


class _WithoutCudnn(ContextDecorator):
    """Turns cuDNN's attention off while any of our passes runs, on whichever thread.

    torch prefers it on an H100 and later. It builds a plan for each new length, which is every
    step, and has given corrupt batches. torch's own context manager cannot overlap with itself,
    since the switch is one for the whole process.
    """

    def __init__(self) -> None:
        self._lock, self._passes, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._passes:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._passes += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._passes -= 1
            if not self._passes:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


without_cudnn = _WithoutCudnn()


def use_grouped_attention(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if config.model_type in MODEL_TYPES and config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        config._attn_implementation = _NAME


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    """Run SDPA with the query heads of each KV group folded into the token dimension."""
    rows, heads, tokens, width = query.shape
    group = heads // key.shape[1]
    if attention_mask is None or group == 1 or not 1 < tokens <= _MAX_TOKENS:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, -1, group * tokens, width),
        key,
        value,
        attention_mask.repeat(1, 1, group, 1),
        scale=options.get("scaling"),
    )
    return output.reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous(), None
