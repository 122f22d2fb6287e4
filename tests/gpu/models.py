"""Small random-weight models and a byte-level tokenizer, made without the network."""

import tokenizers
import torch
import transformers as hf

_SPECIAL = ["<|start|>", "<|end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Heads are as wide as real ones, so that a GPU picks the kernels that real models get.
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
FAMILIES = {
    "attention": lambda: hf.LlamaConfig(**_SIZES),
    "sliding-window": lambda: hf.Gemma3TextConfig(
        **_SIZES,
        head_dim=64,
        sliding_window=48,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "hybrid": lambda: hf.Lfm2Config(**_SIZES, layer_types=["conv", "full_attention"]),
    "experts": lambda: hf.Qwen3MoeConfig(
        **_SIZES, head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
}


def save_model(family, folder):
    """Save a checkpoint, and return the same weights in float32 on the CPU."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(FAMILIES[family]()).to(torch.bfloat16)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _tokenizer():
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    letters = {letter: index for index, letter in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL[1], chat_template=_TEMPLATE
    )
