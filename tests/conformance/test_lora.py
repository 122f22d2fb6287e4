"""Adapters, at load and from call to call."""

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.exceptions import ModelInvalidRequestError
from pydantic import ValidationError

from tests.support.engines import info
from tests.support.loras import write_lora

# Longer than one of vLLM's cache blocks.
PROMPT = "Once upon a time there lived a king. " * 15 + "His name was"


@pytest.mark.trained
def test_adapter_changes_greedy_text_until_it_is_removed(engine, tmp_path):
    first, second = (write_lora(engine, tmp_path / f"лора {n}", seed=n) for n in range(2))
    if engine.name == "ctransformers":
        with pytest.raises(ValidationError, match=r"has no `lora`.*llama.cpp"):
            engine.llm(lora=first)
        return
    options = {**engine.exact(), "temperature": 0, "max_tokens": 6, "ignore_eos": True}
    with engine.llm(**options) as plain:
        base = plain.invoke(PROMPT)
    engine.release()
    with engine.llm_class(**options, lora=first) as llm:
        runs = [info(llm, PROMPT, **lora) for lora in ({}, {"lora": second}, {}, {"lora": False})]
        texts = [run["text"] for run in runs]
        assert len(set(texts)) == 3 and (texts[2], texts[3]) == (texts[0], base)
        cached = [run["usage_metadata"]["input_token_details"]["cache_read"] for run in runs]
        assert cached[:2] == [0, 0] and cached[2] >= 128

        streams = [llm.stream(PROMPT, lora=lora) for lora in (first, second, False)]
        starts = [next(stream) for stream in streams]
        together = [start + "".join(rest) for start, rest in zip(starts, streams, strict=True)]
        assert together == [texts[0], texts[1], base]

        with llm.model_copy(update={"cache": InMemoryCache()}) as caching:
            assert [caching.invoke(PROMPT, lora=lora) for lora in (first, second)] == texts[:2]
            write_lora(engine, second, seed=0)
            assert caching.invoke(PROMPT, lora=second) == texts[0]

        with pytest.raises(ModelInvalidRequestError, match="LoRA of this model"):
            llm.invoke(PROMPT, lora=write_lora(engine, tmp_path / "misfit", width=64))
        assert llm.invoke(PROMPT) == texts[0]
