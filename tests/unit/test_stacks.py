"""The deepest grammar that we accept compiles on a small stack, such as Windows gives a thread."""

import threading

import pytest

from langchain_localllm._common.stacks import on_large_stack
from tests.support.processes import assert_runs


def test_long_chains_of_rules_and_terminals():
    assert_runs("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.support.scripted import scripted_llm

        def reply(name, length):
            rules = [f'{name}{n}: "a" {name}{n + 1}' for n in range(length)]
            grammar = "\\n".join([f"start: {name}0", *rules, f'{name}{length}: "b"'])
            return scripted_llm("", grammar=grammar).invoke("x")

        threading.stack_size(1 << 20)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(reply, "r", 990).result() == "a" * 990 + "b"
            assert pool.submit(reply, "T", 400).result() == "a" * 400 + "b"
    """)


def test_errors_reach_the_caller_and_other_threads_keep_their_size():
    with pytest.raises(ZeroDivisionError):
        on_large_stack(lambda: 1 / 0)
    assert threading.stack_size() == 0
