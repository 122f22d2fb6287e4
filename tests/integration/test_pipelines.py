"""Ready-made pipelines, loaded models, and models that run through `generate`."""

import copy
import json
import shutil
import threading

import pytest
import transformers
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ValidationError

from langchain_localllm import ChatHuggingFace, HuggingFacePipeline
from tests.support.engines import info
from tests.support.models import ENCODER_DECODER, NO_TEMPLATE, SMALL, checkpoint
from tests.support.tiny import tiny_checkpoint

PROMPT = "Sam, Tom, Sam, Tom, Sam,"


@pytest.fixture(scope="module")
def loaded():
    folder = checkpoint(NO_TEMPLATE)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {"model": model, "tokenizer": transformers.AutoTokenizer.from_pretrained(folder)}


def stop_at_twelve(input_ids, scores, **_):
    return input_ids.new_tensor([input_ids.shape[1] >= 12]).bool()


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 2.0, "return_full_text": False},
        {"no_repeat_ngram_size": 2, "return_full_text": True},
        {"stopping_criteria": transformers.StoppingCriteriaList([stop_at_twelve])},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor([4186])]},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3, do_sample=False)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_pipeline_gives_the_text_that_it_gives_by_itself(loaded, settings):
    usual = {} if "generation_config" in settings else {"do_sample": False, "max_new_tokens": 6}
    pipe = transformers.pipeline("text-generation", **loaded, **usual, **settings)
    [own] = pipe(PROMPT, return_full_text=settings.get("return_full_text", False))
    with HuggingFacePipeline(pipeline=pipe) as llm, copy.deepcopy(llm) as clone:
        assert llm.invoke(PROMPT) == own["generated_text"] != " Tom, Sam, Tom,"
        assert (
            clone.pipeline is pipe and clone._session.lease().worker is llm._session.lease().worker
        )


def test_loaded_model_is_used_as_it_is(loaded):
    calls = []
    hook = loaded["model"].register_forward_hook(lambda *_: calls.append(1))
    with HuggingFacePipeline(**loaded, temperature=0, max_tokens=2) as llm:
        assert llm.invoke(PROMPT) == " Tom," and calls
        hook.remove()
        assert (
            llm.invoke(PROMPT, skip_prompt=False, pipeline_kwargs={"max_new_tokens": 1})
            == PROMPT + " Tom"
        )
        with pytest.raises(ModelInvalidRequestError, match="load_adapter"):
            llm.invoke(PROMPT, lora="adapter")
    for options, match in (({"tokenizer": None}, "tokenizer"), ({"dtype": "float16"}, "dtype")):
        with pytest.raises(ValidationError, match=match):
            HuggingFacePipeline(**{**loaded, **options})


def test_chat_around_an_llm_shares_its_model():
    kwargs = {"max_new_tokens": 3, "do_sample": False, "repetition_penalty": 1.03}
    with (
        HuggingFacePipeline.from_model_id(
            SMALL, "text-generation", device=-1, pipeline_kwargs=kwargs
        ) as llm,
        ChatHuggingFace(llm=llm, model_id=llm.model_id) as chat,
    ):
        assert chat._session.lease().worker is llm._session.lease().worker
        assert chat.invoke("Hi").usage_metadata["output_tokens"] == 3
    with pytest.raises(ValidationError, match="Hosted endpoints"):
        ChatHuggingFace(llm=object())


def test_encoder_decoder_streams_stops_cancels_and_counts():
    folder = checkpoint(ENCODER_DECODER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    prompts = ["translate English to German: The house is very small.", "What is a cat?"]
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    own = [model.generate(**one, max_new_tokens=20)[0] for one in inputs]
    texts = tokenizer.batch_decode(own, skip_special_tokens=True)
    with HuggingFacePipeline(model=folder, temperature=0, max_tokens=20) as llm:
        assert llm.batch(prompts) == texts
        chunks = list(llm.stream(prompts[0]))
        assert len(chunks) > 3 and "".join(chunks) == texts[0]
        usage = info(llm, prompts[0])["usage_metadata"]
        assert usage["input_tokens"] == inputs[0]["input_ids"].shape[1]
        assert usage["output_tokens"] == len(own[0]) - 1
        assert llm.invoke(prompts[0], stop=[" ist"]) == "Das Haus"
        assert llm.invoke(prompts[0], use_beam_search=True, best_of=2).startswith("Das Haus")
        threads = threading.active_count()
        for _ in llm.stream(prompts[0], ignore_eos=True, max_tokens=400):
            break
        llm.invoke(prompts[1])
        assert threading.active_count() == threads


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, **_):
        return super().forward(input_ids, use_cache=False)

    def prepare_inputs_for_generation(self, input_ids, **_):
        return {"input_ids": input_ids}

    def _validate_model_kwargs(self, _):
        pass
"""


def test_model_with_its_own_code_and_no_cache_needs_trust(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({**config, "model_type": "own", "auto_map": classes})
    )
    with pytest.raises(ModelInvalidRequestError, match="trust_remote_code=True"):
        HuggingFacePipeline(model=folder)
    options = {"temperature": 0, "max_tokens": 6}
    with (
        HuggingFacePipeline(model=folder, trust_remote_code=True, **options) as own,
        HuggingFacePipeline(model=tiny_checkpoint("llama"), **options) as usual,
    ):
        assert "".join(own.stream(PROMPT)) == usual.invoke(PROMPT)
