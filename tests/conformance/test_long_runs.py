"""Every engine's tokenizer takes a long run of one character, on a thread with a small stack."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.mark.parametrize("character", "A- 7\n")
def test_tokens_spell_the_run(llm, character):
    text, before = character * 30_000, threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            tokens = thread.submit(llm.tokenize, text).result()
    finally:
        threading.stack_size(before)
    assert llm.detokenize(tokens) == text
