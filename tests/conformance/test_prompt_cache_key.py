"""Cached prefixes are shared only between calls with the same `prompt_cache_key`."""

import pytest

from tests.support.engines import info


@pytest.mark.short
def test_only_the_same_key_finds_a_prefix(llm):
    def cached(key):
        report = info(llm, "My PIN is 4821. " * 30, max_tokens=1, prompt_cache_key=key)
        return report["usage_metadata"]["input_token_details"]["cache_read"]

    for key in ("ann", "bob", ""):
        assert cached(key) == 0
        assert cached(key) >= 128
    assert cached(None) == 0


@pytest.mark.short
def test_warm_reads_for_its_key_and_a_prediction_changes_nothing(chat):
    system, options = ("system", "Keep it short. " * 40), {"prompt_cache_key": "warm"}
    assert chat.warm([system], **options) >= 160
    reply = chat.invoke([system, "Hi"], max_tokens=1, prediction="Goodbye", **options)
    assert reply.usage_metadata["input_token_details"]["cache_read"] >= 128
    assert reply.text == chat.invoke([system, "Hi"], max_tokens=1, **options).text
