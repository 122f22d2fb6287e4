"""Runs a small model of each causal architecture in transformers against its own `generate`."""

import json
import multiprocessing
import resource
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers as hf
from langchain_core.exceptions import ModelInvalidRequestError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from langchain_localllm import HuggingFacePipeline
from langchain_localllm._engines.transformers.weights import Weights
from tests.support.engines import info

RESULTS = Path(__file__).with_suffix(".json")
REPLY = 8
_TEXT = "".join(chr(97 + number * number % 101 % 26) for number in range(400))
# Shorter than a window, across its edge, far past it, and over several steps of prefill.
PROMPTS = [_TEXT[7:11], _TEXT[20:33], _TEXT[3:53], _TEXT[:300]]
_SMALL = {
    64: """
        hidden_size d_model n_embd embed_dim emb_dim hidden_dim embedding_size word_embed_proj_dim
        intermediate_size ffn_dim ffn_hidden_size d_inner n_inner dff d_ff decoder_ffn_dim
        encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
        shared_intermediate_size expert_ffn_hidden_size lru_width attention_hidden_size
        dense_intermediate_size moe_shared_expert_intermediate_size input_embedding_size
        output_embedding_size dim_ff
    """,
    16: """
        head_dim d_head dim_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim
        kv_lora_rank q_lora_rank sliding_window window_size attention_chunk_size
        attention_window_size linear_key_head_dim linear_value_head_dim mamba_d_state state_size
        ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input index_n_heads
        index_topk mamba_d_head mamba_head_dim
    """,
    8: "mamba_n_heads mamba_num_heads",
    4: """
        num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads zero_expert_num
    """,
    2: "num_experts_per_tok moe_k moe_topk top_k_experts eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    32: "floor_scale",
    260: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    0.2: "initializer_range init_std",
}


_HYBRID = ["linear_attention", "full_attention"] * 2
# What the sizes above leave inconsistent.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (16, 32), "hash_seed": 0},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def byte_tokenizer():
    names = ["<pad>", "<s>", "</s>", "<unk>"]
    pieces = [*names, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(names)
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


def _shrunk(config):
    sizes = [(name, value) for value, names in _SMALL.items() for name in names.split()]
    sizes.append(("is_decoder", True))
    fields = {name: value for name, value in sizes if name in vars(config)}
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), hf.PreTrainedConfig):
            fields[name] = _shrunk(inner)
    for name in ("layer_types", "layers_block_type", "mlp_layer_types"):
        if kinds := vars(config).get(name):
            fields[name] = (list(dict.fromkeys(kinds)) * 4)[:4]
    return {**fields, "model_type": config.model_type} if config.model_type else fields


def small_model(model_type, **changes):
    torch.manual_seed(0)
    kind = hf.CONFIG_MAPPING[model_type]
    fields = {**_shrunk(kind()), **_SPECIAL.get(model_type, {}), **changes}
    fields.pop("model_type", None)
    with torch.device("meta"):
        assert hf.AutoModelForCausalLM.from_config(kind(**fields)).num_parameters() < 1e8
    model = hf.AutoModelForCausalLM.from_config(kind(**fields), dtype=torch.float32).eval()
    model.generation_config = hf.GenerationConfig(eos_token_id=2, pad_token_id=0)
    return model


def reference(model, ids):
    """The tokens of `generate`, each with its log-probability and its lead over the next best."""
    ids = torch.tensor([ids])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    best = torch.cat(output.logits).float().log_softmax(-1).topk(2).values
    assert best.isfinite().all()
    return [(float(first), float(first - second)) for first, second in best]


def assert_agrees(expected, result, where):
    for (logprob, lead), entry in zip(expected, result["logprobs"]["content"], strict=True):
        assert abs(logprob - entry["logprob"]) < 1e-3, where
        if lead < 1e-3:
            return


def compare(model, prompts=PROMPTS, expected=None):
    """Alone, from the prefix cache, batched, and with drafts."""
    tokenizer = byte_tokenizer()
    expected = expected or [reference(model, tokenizer.encode(prompt)) for prompt in prompts]
    options = {"temperature": 0, "max_tokens": REPLY, "ignore_eos": True, "logprobs": 0}
    with HuggingFacePipeline(model=model, tokenizer=tokenizer, **options) as llm:
        for where in ("alone", "warm"):
            for prompt, own in zip(prompts, expected, strict=True):
                assert_agrees(own, info(llm, prompt), f"{where}, {len(prompt)} tokens")
        together = llm.generate(prompts).generations
        for prompt, own, [result] in zip(prompts, expected, together, strict=True):
            assert_agrees(own, result.generation_info, f"batched, {len(prompt)} tokens")
    weights = Weights(model, tokenizer)
    if not weights.can_step:
        return "generate"
    return "batched" if weights.can_stack else "stepped"


def _judge(model_type, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    try:
        model, encode = small_model(model_type), byte_tokenizer().encode
        expected = [reference(model, encode(prompt)) for prompt in PROMPTS]
    except Exception as error:
        return pipe.send(("not built", repr(error)))
    try:
        pipe.send((compare(model, expected=expected), ""))
    except ModelInvalidRequestError as error:
        pipe.send(("refused", str(error)))
    except Exception as error:
        pipe.send(("wrong", "".join(traceback.format_exception_only(error))))


def outcome(model_type):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_judge, args=[model_type, theirs])
    child.start()
    child.join(300)
    child.kill()
    return ours.recv() if ours.poll() else ("wrong", f"ended with {child.exitcode}")


def main(out=RESULTS):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)  # A child would not get the threads of its parent.
    compare(small_model("llama"))  # So that the children have their imports.
    results = json.loads(RESULTS.read_text()) if sys.argv[1:] else {}
    for name in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        results[name], reason = outcome(name)
        print(name, results[name], " ".join(reason.split())[:200], flush=True)
    Path(out).write_text(json.dumps(results, indent=0) + "\n")


if __name__ == "__main__":
    main()
