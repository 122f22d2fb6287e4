"""Our step loop and our loading, against what transformers does by itself."""

import json
import shutil
from importlib.resources import files

import pytest
import torch
import transformers as hf
from langchain_core.exceptions import ModelInvalidRequestError
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from langchain_localllm import HuggingFacePipeline
from langchain_localllm._engines import hardware
from langchain_localllm._engines.transformers import generation_config
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support import transformers_sweep as sweep
from tests.support.engines import assert_same_but_for_a_tie, info
from tests.support.processes import assert_runs
from tests.support.tiny import tiny_checkpoint

TEXT = sweep.PROMPTS[-1]
GREEDY = {"temperature": 0, "max_tokens": 8}


def long_rope(switch):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0 + 3 * n for n in range(8)]}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": switch, **factors}
    return sweep.small_model(
        "phi3", rope_parameters=rope, original_max_position_embeddings=switch, sliding_window=None
    )


@pytest.mark.parametrize(("switch", "lengths"), [(32, [4, 28, 32, 60]), (280, [300, 10, 276])])
def test_long_rope_around_its_switch(switch, lengths):
    assert sweep.compare(long_rope(switch), [TEXT[:length] for length in lengths]) == "batched"


def test_drafts_on_both_sides_of_the_switch(steps):
    options = {"tokenizer": sweep.byte_tokenizer(), "max_tokens": 30, "logprobs": 2}
    with HuggingFacePipeline(model=long_rope(32), temperature=0, **options) as llm:
        bias = dict.fromkeys(llm.tokenize("a"), 50)
        plain, drafted = (info(llm, "a" * 20, logit_bias=bias, speculate=s) for s in (False, True))
    assert_same_but_for_a_tie(plain, drafted)
    assert {e.position < 32 for step in steps for e in step if e.rows > 1} == {True, False}


def test_llama_4_beside_a_longer_neighbour():
    model = sweep.small_model("llama4_text", attn_scale=1.0, attention_chunk_size=256)
    assert sweep.compare(model, [TEXT[:20], TEXT[5:105]]) == "batched"


@pytest.mark.slow
def test_every_architecture_is_as_the_docs_say(tmp_path):
    assert_runs(f"import {sweep.__name__} as s; s.main({str(tmp_path / 'r')!r})", timeout=7200)
    results = json.loads((tmp_path / "r").read_text())
    assert results == json.loads(sweep.RESULTS.read_text()) and "wrong" not in results.values()


def saved(model, folder, **generation):
    model.generation_config.update(**generation)
    model.save_pretrained(folder), sweep.byte_tokenizer().save_pretrained(folder)
    return folder


XYZ = sweep.byte_tokenizer().encode("xyz")
ONLY_XYZ = {"suppress_tokens": [token for token in range(260) if token not in (*XYZ, 2)]}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"begin_suppress_tokens": XYZ[:2], "min_new_tokens": 4},
        {"no_repeat_ngram_size": 1, "min_length": 4},
        {"bad_words_ids": [XYZ[:1], XYZ[1:]]},
        {"sequence_bias": [[XYZ[1:2], 20.0]]},
        {"exponential_decay_length_penalty": [1, 9.0]},
        {"forced_bos_token_id": XYZ[1]},
    ],
    ids=str,
)
def test_generation_config_is_applied_as_generate_does(tmp_path, fields):
    model, tokenizer = sweep.small_model("llama"), sweep.byte_tokenizer()
    with HuggingFacePipeline(model=saved(model, tmp_path, **ONLY_XYZ, **fields), **GREEDY) as llm:
        for prompt in ("a", "bcd"):
            own = model.generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=8)
            assert prompt + llm.invoke(prompt) == tokenizer.decode(own[0], skip_special_tokens=True)
        assert llm.invoke("a", choices=["no", "on"]) in ("no", "on")


def test_field_that_is_not_applied_is_named(tmp_path):
    with pytest.warns(UserWarning, match="num_beams=4.*use_beam_search"):
        HuggingFacePipeline(model=saved(sweep.small_model("llama"), tmp_path, num_beams=4)).close()


def test_every_field_of_a_generation_config_is_accounted_for():
    read_elsewhere = "do_sample eos_token_id decoder_start_token_id"
    # The caller's `max_tokens` bounds a reply, and these only qualify beams or a length.
    overridden = """max_length max_new_tokens forced_eos_token_id early_stopping length_penalty
        diversity_penalty"""
    leave_the_text_alone = """use_mtp use_cache cache_implementation cache_config max_cache_len
        renormalize_logits remove_invalid_values output_attentions output_hidden_states
        output_scores output_logits return_dict_in_generate pad_token_id bos_token_id is_assistant
        num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
        target_lookbehind assistant_ensemble_weight speculation_type compile_config disable_compile
        continuous_batching_config low_memory prefill_chunk_size _from_model_config
        transformers_version"""
    ours = generation_config
    known = {*ours.SAMPLING, *ours.PROCESSORS, *ours.REFUSED, *ours.OF_GENERATE}
    known |= set(f"{read_elsewhere} {overridden} {leave_the_text_alone}".split())
    assert vars(hf.GenerationConfig()).keys() <= known


def test_mxfp4_that_becomes_bfloat16_is_named_and_counted(tmp_path, monkeypatch):
    saved(sweep.small_model("gpt_oss"), tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"quantization_config": {"quant_method": "mxfp4"}, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="bfloat16.*ChatLlamaCpp"):
        with HuggingFacePipeline(model=tmp_path, **GREEDY) as llm:
            assert info(llm, "Hi", ignore_eos=True)["finish_reason"] == "length"
        del llm
        monkeypatch.setattr(hardware, "free_memory", lambda: 100_000)
        with pytest.raises(ModelInvalidRequestError, match="GB are free"):
            HuggingFacePipeline(model=tmp_path, device_map="cpu")


def test_mistral_with_a_tekken_file(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("mistral3"), tmp_path / "m")
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    assert not hasattr(hf.AutoTokenizer.from_pretrained(folder), "backend_tokenizer")
    with HuggingFacePipeline(model=folder, **GREEDY) as llm:
        assert llm.detokenize(llm.tokenize("Hello")) == "Hello" and llm.invoke("Hello")


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"top_p": 0.9}, {"repetition_penalty": 1.2}, {"regex": "[a-z]{40}"}],
)
def test_a_step_reads_from_the_device_once(monkeypatch, options):
    reads, step, cpu = [], Scheduler.step, torch.Tensor.cpu

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads[-1] += function.__name__.startswith(("_local_scalar_dense", "nonzero"))
            return function(*args, **(kwargs or {}))

    def counted_step(self):
        reads.append(0)
        with Counting():
            return step(self)

    def counted_copy(self):
        reads[-1] += 1
        return cpu(self)

    with HuggingFacePipeline(model=tiny_checkpoint("llama"), max_tokens=5, ignore_eos=True) as llm:
        monkeypatch.setattr(Scheduler, "step", counted_step)
        monkeypatch.setattr(torch.Tensor, "cpu", counted_copy)
        llm.generate([f"{n} and" + " so" * n for n in range(8)], **options)
    assert reads == [1] + [2] * 4  # The second is the model's own look at the padding mask.
