"""A worker that runs Aphrodite's CUDA wheel on a CPU, which has no compiled kernels for one.

Only attention and its cache are supplied here. The scheduler and the samplers are Aphrodite's.
"""

from dataclasses import replace
from itertools import pairwise

import torch


def find_cells(starts, positions, block_tables, cells, block_size):
    for blocks, (start, end) in zip(block_tables, pairwise(starts.tolist()), strict=False):
        own = positions[start:end]
        cells[start:end] = blocks[own // block_size].long() * block_size + own % block_size


def store(keys, values, key_cache, value_cache, cells, *_):
    for new, cache in ((keys, key_cache), (values, value_cache)):
        block_size = cache.shape[2]
        cache[cells // block_size, :, cells % block_size] = new[: len(cells)]


def attend(
    queries, key_cache, value_cache, output, starts, lengths, scale, is_causal, alibi, window,
    block_tables, softcap, *_,
):  # fmt: skip
    assert is_causal and alibi is None and window == -1 and not softcap, "Only for plain Llamas."
    spans = pairwise(starts.tolist())
    for blocks, length, (start, end) in zip(block_tables, lengths.tolist(), spans, strict=False):
        used = blocks[: (length - 1) // key_cache.shape[2] + 1].long()
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries[start:end].transpose(0, 1)[None], keys, values, visible,
            scale=scale, enable_gqa=True,
        )[0].transpose(0, 1)  # fmt: skip


def patched_worker():
    kernels = torch.ops._C
    kernels.init_cpu_memory_env = kernels.get_scheduler_metadata = lambda *_: None
    kernels.silu_and_mul = None  # Looked up, and never called without custom ops.
    kernels.compute_slot_mapping_kernel_impl = find_cells
    kernels.cpu_attn_reshape_and_cache = store
    kernels.cpu_attention_with_kv_cache = attend

    from aphrodite.utils.cpu_triton_utils import compute_slot_mapping_kernel
    from aphrodite.v1.sample.ops import SamplingOps
    from aphrodite.v1.worker.cpu_worker import CPUWorker

    def with_the_callers_arguments(
        _n, _m, starts, positions, tables, _stride, size, cells, *_, **__
    ):
        find_cells(starts, positions, tables, cells, size)

    compute_slot_mapping_kernel.func = with_the_callers_arguments
    # Without this tensor, DRY takes Aphrodite's own path in Python.
    dry = SamplingOps.apply_dry
    SamplingOps.apply_dry = lambda self, logits, metadata: dry(
        self, logits, replace(metadata, token_history_ids_cpu=None)
    )
    return CPUWorker


Worker = patched_worker()
