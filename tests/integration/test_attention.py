"""Our attention for a few tokens gives transformers' own logits."""

from unittest.mock import Mock

import pytest
import torch
import transformers
from transformers.integrations import sdpa_attention

from langchain_localllm._engines.transformers.attention import MODEL_TYPES, use_grouped_attention
from tests.support.engines import TRANSFORMERS

SIZES = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "layer_types": ["full_attention"],
    "initializer_range": 0.2,
}


@pytest.fixture
def copies(monkeypatch):
    monkeypatch.setattr(sdpa_attention, "repeat_kv", Mock(wraps=sdpa_attention.repeat_kv))
    return sdpa_attention.repeat_kv


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_same_logits_without_a_copy(model_type, copies):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids, mask = torch.randint(64, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])

    def logits():
        return model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]

    own = logits()
    copies.reset_mock()
    use_grouped_attention(model)
    torch.testing.assert_close(logits(), own)
    assert not copies.called


def test_going_on_from_a_cached_prefix_does_not_copy_it_for_each_head(copies):
    with TRANSFORMERS.llm(max_tokens=1) as llm:
        llm.invoke("A cached beginning")
        llm.invoke("A cached beginning, and some further words")
    assert not copies.called
