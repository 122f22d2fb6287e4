"""Wrappers, offload, adapters, and caches that cannot rewind, on random weights."""

import pytest
import torch
import transformers

from tests.support.engines import LLAMA_CPP, TRANSFORMERS, assert_same_but_for_a_tie, info
from tests.support.tiny import tiny_checkpoint, tiny_gguf

PROMPTS = ["One two", "The quick brown fox jumps over the lazy dog. " * 3, "A b c d e f g"]
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def assert_matches_generate(llm, model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        own = model.generate(input_ids=ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        assert llm.invoke(prompt) == tokenizer.decode(own, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_5", "lfm2", "mamba"])
def test_step_loop_matches_generate(name):
    folder = tiny_checkpoint(name)
    [saved_as] = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, saved_as).from_pretrained(folder, dtype=torch.float32)
    with TRANSFORMERS.llm(model=folder, **OPTIONS) as llm:
        assert_matches_generate(llm, model, folder)


def load_options(engine, name):
    if engine is TRANSFORMERS:
        return {"model": tiny_checkpoint(name)}
    return {**engine.exact(), "model": tiny_gguf(name)}


CACHES = [
    *(
        pytest.param(TRANSFORMERS, n, id=f"transformers-{n}")
        for n in ("gemma3", "qwen3_5", "lfm2", "mamba")
    ),
    *(pytest.param(LLAMA_CPP, n, id=f"llamacpp-{n}") for n in ("exaone4", "lfm2", "mamba")),
]


@pytest.mark.parametrize(("runs_on", "name"), CACHES)
def test_batched_chunked_and_warm_runs_match_lone_and_cold_ones(runs_on, name):
    options = {**load_options(runs_on, name), **OPTIONS}
    long = PROMPTS[1] * 20
    prompts = [*PROMPTS, long, long[:200] + " but then", long + "And so"]
    with runs_on.llm(**options, prefix_cache_bytes=0) as cold, runs_on.llm(**options) as warm:
        batched = [g[0].generation_info for g in warm.generate(prompts).generations]
        for prompt, together in zip(prompts, batched, strict=True):
            alone = info(cold, prompt)
            assert_same_but_for_a_tie(alone, together, 0.01)
            assert_same_but_for_a_tie(alone, info(warm, prompt), 0.01)
        first = "A talk begins here and it goes on for more than a window"
        warm.invoke(first, choices=[" yes"])
        resumed = info(warm, first + " yes, and on")
        assert resumed["usage_metadata"]["input_token_details"][
            "cache_read"
        ] >= warm.get_num_tokens(first)
        assert_same_but_for_a_tie(info(cold, first + " yes, and on"), resumed, 0.01)


def test_disk_offload(tmp_path):
    folder = tiny_checkpoint("llama")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    spread = {
        "device_map": {**places, "model.layers.1": "disk"},
        "model_kwargs": {"offload_folder": str(tmp_path)},
    }
    with (
        TRANSFORMERS.llm(model=folder, **OPTIONS) as plain,
        TRANSFORMERS.llm(model=folder, **spread, **OPTIONS) as offloaded,
    ):
        weights = offloaded._session.lease().info.vocabulary
        assert weights is not plain._session.lease().info.vocabulary
        assert offloaded.batch(PROMPTS) == plain.batch(PROMPTS)


def test_peft_adapter_folder(tmp_path):
    import peft

    folder = tiny_checkpoint("llama")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path)
    with (
        TRANSFORMERS.llm(model=tmp_path, **OPTIONS) as llm,
        TRANSFORMERS.llm(model=folder, **OPTIONS) as plain,
    ):
        assert_matches_generate(llm, adapted, folder)
        assert llm.batch(PROMPTS) != plain.batch(PROMPTS)


def test_bitsandbytes_checkpoint(tmp_path):
    folder = tiny_checkpoint("llama")
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(folder, quantization_config=quantisation, device_map="cpu").save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    with TRANSFORMERS.llm(model=tmp_path, **OPTIONS) as llm:
        assert_matches_generate(llm, load(tmp_path, device_map="cpu"), folder)


def test_bfloat16_and_only_the_needed_logits(monkeypatch):
    seen, forward = set(), torch.nn.Linear.forward

    def recording(self, inputs):
        if self.out_features == 49152:
            seen.add((inputs.shape[1], inputs.dtype))
        return forward(self, inputs)

    monkeypatch.setattr(torch.nn.Linear, "forward", recording)
    with TRANSFORMERS.llm(
        model=tiny_checkpoint("mistral3"), dtype=torch.bfloat16, **OPTIONS
    ) as llm:
        llm.batch(PROMPTS, temperature=1)
    assert seen == {(1, torch.bfloat16)}


def test_quantised_cache_on_llama_cpp():
    with LLAMA_CPP.llm(type_k="q8_0", type_v="q8_0", n_ctx=256, max_tokens=1) as llm:
        assert llm.invoke("The capital of France is") == " Paris"
