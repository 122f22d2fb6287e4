"""Greedy text is what llama.cpp and transformers write by themselves."""

import pytest

from tests.conformance.test_equivalence import MESSAGES, PROMPTS
from tests.support.engines import LLAMA_CPP, TRANSFORMERS
from tests.support.models import NO_TEMPLATE, SMALL, checkpoint


def test_llama_cpp_greedy_text_is_the_engines_own():
    from llama_cpp import Llama

    options = LLAMA_CPP.exact()
    reference = Llama(options["model"], n_ctx=512, type_k=0, type_v=0, verbose=False)
    greedy = {"temperature": 0, "max_tokens": 24, "repeat_penalty": 1.0}
    with (
        LLAMA_CPP.llm(**options, max_tokens=24) as llm,
        LLAMA_CPP.chat(**options, max_tokens=24) as chat,
    ):
        for prompt in PROMPTS[:3]:
            assert (
                llm.invoke(prompt)
                == reference.create_completion(prompt, **greedy)["choices"][0]["text"]
            )
        own, reply = reference.create_chat_completion(MESSAGES, **greedy), chat.invoke(MESSAGES)
    reference.close()
    assert reply.text == own["choices"][0]["message"]["content"]
    assert reply.usage_metadata["input_tokens"] == own["usage"]["prompt_tokens"]


@pytest.mark.parametrize("repo", [SMALL, NO_TEMPLATE])
def test_transformers_greedy_text_is_the_engines_own(repo):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(repo))
    model = AutoModelForCausalLM.from_pretrained(checkpoint(repo), dtype="float32")

    def own(inputs, **options):
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False, **options)[0]
        return tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    with TRANSFORMERS.llm(model=repo, max_tokens=16) as llm:
        # distilgpt2 has no pad token, and these prompts differ in length.
        inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
        assert llm.batch(PROMPTS) == [own(one) for one in inputs]
        assert llm.invoke(PROMPTS[2], repetition_penalty=1.5) == own(
            inputs[2], repetition_penalty=1.5
        )
    if repo == SMALL:
        inputs = tokenizer.apply_chat_template(
            MESSAGES, add_generation_prompt=True, return_tensors="pt"
        )
        with TRANSFORMERS.chat(max_tokens=16) as chat:
            assert chat.invoke(MESSAGES).text == own(inputs)
            assert chat.get_num_tokens_from_messages(MESSAGES) == inputs["input_ids"].shape[1]
