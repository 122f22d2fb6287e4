"""Random-weight models of other architectures, a few layers deep, on SmolLM2's tokenizer."""

import torch
import transformers as hf

from tests.support.models import SMALL, checkpoint, convert, made_once

TEXT = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_GEMMA = {
    **TEXT,
    "head_dim": 32,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
QWEN = {
    **TEXT,
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

_MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config=_GEMMA,
            vision_config={**_VISION, "image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
    ),
    "mistral3": lambda: hf.Mistral3ForConditionalGeneration(
        hf.Mistral3Config(
            text_config={**TEXT, "model_type": "mistral", "head_dim": 32},
            vision_config={**_VISION, "model_type": "pixtral", "head_dim": 16},
        )
    ),
    "qwen3_5": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(
            text_config=QWEN,
            vision_config={
                "depth": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_heads": 2,
                "out_hidden_size": 64,
            },
        )
    ),
    "lfm2": lambda: hf.Lfm2ForCausalLM(
        hf.Lfm2Config(**TEXT, layer_types=["conv", "full_attention"])
    ),
    "mamba": lambda: hf.MambaForCausalLM(
        hf.MambaConfig(
            vocab_size=49152,
            hidden_size=64,
            num_hidden_layers=2,
            eos_token_id=2,
            initializer_range=0.5,
        )
    ),
    "gemma3_text": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(
            **{**TEXT, "num_hidden_layers": 6, "max_position_embeddings": 32768},
            head_dim=32,
            sliding_window=128,
        )
    ),
    # With a tied head, random weights only ever repeat their last token.
    "gemma3_untied": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(**_GEMMA, tie_word_embeddings=False)
    ),
    "phi3": lambda: hf.Phi3ForCausalLM(
        hf.Phi3Config(
            **{**TEXT, "max_position_embeddings": 16384},
            original_max_position_embeddings=4096,
            rope_parameters={
                "rope_type": "longrope",
                "short_factor": [1.0] * 16,
                "long_factor": [4.0] * 16,
            },
        )
    ),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(
            **TEXT, head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
        )
    ),
    "exaone4": lambda: hf.Exaone4ForCausalLM(hf.Exaone4Config(**_GEMMA, sliding_window_pattern=2)),
}


def tiny_checkpoint(name):
    def make(path):
        torch.manual_seed(0)
        _MODELS[name]().to(torch.bfloat16).save_pretrained(path)
        hf.AutoTokenizer.from_pretrained(checkpoint(SMALL)).save_pretrained(path)

    return made_once(f"tiny-{name}", make)


def tiny_gguf(name):
    def make(path):
        # By a name such as "Phi3", llama.cpp would expect that family's tokens.
        convert(tiny_checkpoint(name), path, "f32", "--model-name", "tiny")

    return made_once(f"tiny-{name}.gguf", make)
