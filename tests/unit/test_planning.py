"""Fitting a large GGUF model to machines other than this one."""

import pytest

from langchain_localllm._engines.llama_cpp.planning import (
    GIB,
    Memory,
    Overrides,
    plan_for,
    shape_of,
)


def shape(architecture, gigabytes, cache="f16", **keys):
    metadata = {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    return shape_of(
        {"general.architecture": architecture, **metadata}, int(gigabytes * GIB), cache, cache
    )


def gemma_27b(cache="f16"):
    return shape(
        "gemma3", 15.4, cache, block_count=62, context_length=131072, embedding_length=5376,
        attention__head_count=32, attention__head_count_kv=16, attention__key_length=128,
        attention__value_length=128, attention__sliding_window=1024,
    )  # fmt: skip


HYBRID_27B = shape(
    "qwen35", 15.6, block_count=64, context_length=262144, embedding_length=5120,
    attention__head_count=24, attention__head_count_kv=4, attention__key_length=256,
    attention__value_length=256, full_attention_interval=4, ssm__inner_size=6144,
    ssm__state_size=128, ssm__conv_kernel=4,
)  # fmt: skip
LLAMA_8B = shape(
    "llama", 4.6, block_count=32, context_length=131072, embedding_length=4096,
    attention__head_count=32, attention__head_count_kv=8,
)  # fmt: skip


def test_cost_of_each_kind_of_layer():
    assert LLAMA_8B.token_bytes == 128 * 1024
    assert (gemma_27b().token_bytes, gemma_27b().window_token_bytes) == (10 * 8192, 52 * 8192)
    assert HYBRID_27B.token_bytes == 16 * 4096
    assert HYBRID_27B.state_bytes == 48 * 4 * 6144 * 132
    assert gemma_27b("q8_0").token_bytes == gemma_27b().token_bytes * 17 / 32


@pytest.mark.parametrize("model", [gemma_27b(), HYBRID_27B], ids=["sliding", "hybrid"])
@pytest.mark.parametrize("gigabytes", [8, 12, 24])
def test_27b_model_gets_16k_tokens_and_fills_the_gpu(model, gigabytes):
    gpu = gigabytes * GIB
    plan = plan_for(model, Memory(host=32 * GIB, gpu=gpu), Overrides())
    total = model.weight_bytes + plan.cache_bytes(model)
    assert plan.pool >= plan.n_ctx >= 16384
    assert plan.slots > plan.max_running >= 2
    if gigabytes == 24:
        assert plan.n_gpu_layers == -1 and total < gpu
    else:
        assert 0.8 * gpu < total * plan.n_gpu_layers / model.layers < gpu


def test_unified_memory_is_not_counted_twice():
    memory = Memory(host=6.5 * GIB, gpu=int(6.5 * GIB), unified=True)
    plan = plan_for(LLAMA_8B, memory, Overrides())
    assert plan.n_gpu_layers == -1
    assert LLAMA_8B.weight_bytes + plan.cache_bytes(LLAMA_8B) < memory.gpu


@pytest.mark.parametrize(("gigabytes", "n_ctx"), [(4, 2048), (7, 8192), (8, 16384), (64, 32768)])
def test_context_follows_the_hosts_memory(gigabytes, n_ctx):
    plan = plan_for(LLAMA_8B, Memory(host=gigabytes * GIB), Overrides())
    assert (plan.n_ctx, plan.n_gpu_layers) == (n_ctx, 0)


def test_quantised_cache_puts_more_layers_on_the_gpu():
    memory = Memory(host=32 * GIB, gpu=12 * GIB)
    plain, small = (plan_for(gemma_27b(cache), memory, Overrides()) for cache in ("f16", "q8_0"))
    assert small.n_gpu_layers > plain.n_gpu_layers


def test_what_the_user_sets_is_kept():
    overrides = Overrides(n_ctx=100_000, n_gpu_layers=7, max_batch_size=3, prefix_cache_bytes=GIB)
    plan = plan_for(LLAMA_8B, Memory(host=8 * GIB, gpu=8 * GIB), overrides)
    assert (plan.n_ctx, plan.n_gpu_layers, plan.max_running, plan.pool) == (100_000, 7, 3, 108_192)
