"""Checks that the installed llama.cpp has the C functions and fields that we use."""

import llama_cpp as lib

OLDEST = "0.3.36"
FUNCTIONS = """
    adapter_lora_init backend_init batch_ext_add_token batch_ext_clear batch_ext_free batch_ext_init
    batch_ext_set_output_embd batch_ext_set_output_logits batch_ext_set_pos context_default_params
    free get_embeddings_seq get_logits_ith get_memory init_from_model log_set max_devices
    memory_clear memory_seq_cp memory_seq_pos_min memory_seq_rm
    model_default_params model_free model_get_vocab model_has_encoder model_is_diffusion
    model_is_hybrid model_is_recurrent model_load_from_file model_n_cls_out model_n_embd_out
    model_n_swa n_batch n_rs_seq n_ubatch process sampler_accept sampler_apply sampler_chain_add
    sampler_chain_default_params sampler_chain_init sampler_free sampler_init_dist
    sampler_init_min_p sampler_init_temp sampler_init_top_p sampler_init_typical
    set_adapters_lora state_get_data state_get_size state_seq_get_data_ext state_seq_get_size_ext
    state_seq_set_data_ext state_set_data supports_gpu_offload token_to_piece tokenize vocab_bos
    vocab_eos vocab_get_add_bos vocab_get_add_eos vocab_get_add_sep vocab_get_attr vocab_is_eog
    vocab_n_tokens vocab_sep vocab_type
"""
# ctypes silently accepts an assignment to a field that no longer exists.
_FIELDS = {
    "llama_model_params": "load_mode no_alloc tensor_buft_overrides use_extra_bufts",
    "llama_context_params": "flash_attn_type kv_unified n_outputs_max n_rs_seq swa_full",
}


def check_interface() -> None:
    missing = [f"llama_{name}" for name in FUNCTIONS.split() if not hasattr(lib, f"llama_{name}")]
    for structure, fields in _FIELDS.items():
        kind = getattr(lib, structure, None)
        missing += [f"{structure}.{name}" for name in fields.split() if not hasattr(kind, name)]
    if missing:
        raise ImportError(
            f"llama-cpp-python {lib.__version__} lacks {', '.join(missing)}. If it is older than "
            f"{OLDEST}, upgrade it. If it is newer, upgrade langchain-localllm.",
            name="llama_cpp",
        )
