"""Batching, the prefix cache and memory pressure, on a runner that checks its own caches."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError

from langchain_localllm._runtime.prompt import Media, Prompt
from langchain_localllm._runtime.request import Request, SamplingParams, StopConditions
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support.scripted import CONFIG, ByteVocabulary, ChecksumRunner


def request(prompt, tokens=4):
    return Request(Prompt(prompt.encode()), SamplingParams(temperature=0), StopConditions(tokens))


def expected(asked):
    tokens = list(asked.prompt.tokens)
    for _ in range(asked.stopping.max_tokens):
        tokens.append(ChecksumRunner.next_token(tokens))
    return bytes(tokens[len(asked.prompt) :]).decode()


class Bench:
    def __init__(self, capacity=10**9, can_rewind=True, **config):
        self.runner = ChecksumRunner(
            replace(CONFIG, **config), capacity=capacity, can_rewind=can_rewind
        )
        self.scheduler = Scheduler(self.runner, ByteVocabulary())
        self.texts, self.finals = {}, {}

    def add(self, *requests):
        for asked in requests:
            self.texts[asked] = ""
            self.scheduler.add(asked)

    def step(self):
        for asked, delta in self.scheduler.step():
            assert asked not in self.finals
            self.texts[asked] += delta.text
            if delta.is_final:
                self.finals[asked] = delta

    def run(self, *requests):
        self.add(*requests)
        for _ in range(5000):
            if len(self.finals) == len(self.texts):
                return [self.finals[asked] for asked in requests]
            self.step()
        pytest.fail("The requests never finished.")


def test_requests_share_forward_passes():
    bench = Bench()
    bench.run(*(request(word, 10) for word in ("one", "two", "three")))
    assert [len(step) for step in bench.runner.steps] == [3] * 10


def test_waiting_requests_start_in_order():
    bench = Bench(max_running=1)
    requests = [request(word) for word in "abc"]
    bench.run(*requests)
    assert list(bench.finals) == requests


def test_running_stream_flows_while_a_long_prompt_is_prefilled():
    bench = Bench(mixed_prefill_tokens=10)
    bench.add(stream := request("hi", 50))
    bench.step()
    bench.add(request("x" * 200))
    for count in range(2, 22):
        bench.step()
        assert len(bench.texts[stream]) == count
        assert sum(len(entry.tokens) for entry in bench.runner.steps[-1]) == 11


@pytest.mark.parametrize("can_rewind", [True, False])
def test_several_conversations_stay_warm(can_rewind):
    bench = Bench(can_rewind=can_rewind)
    firsts = [request(letter * 40) for letter in "abc"]
    for first in firsts:
        bench.run(first)
    for first in firsts:
        [final] = bench.run(
            request(bytes(first.prompt.tokens).decode() + bench.texts[first] + "and?")
        )
        assert final.cached_tokens == 43


def test_budget_drops_the_conversation_used_longest_ago():
    bench = Bench(prefix_cache_bytes=100)
    for letter in "abac":
        bench.run(request(letter * 40))
    assert sum(map(len, bench.runner.slots.values())) <= 100
    assert [bench.run(request(letter * 40))[0].cached_tokens for letter in "ab"] == [39, 0]


def test_new_common_prefix_is_prefilled_once():
    bench = Bench()
    bench.run(*(request("p" * 300 + letter, 1) for letter in "abcd"))
    assert bench.runner.tokens_run == 304


def with_image(digest):
    prompt = Prompt(b"a" * 20, Media(digest, [0] * 30, image=None), b"What is it?")
    return Request(prompt, SamplingParams(temperature=0), StopConditions(1))


def test_prefix_cache_tells_two_images_apart():
    bench = Bench()
    finals = [bench.run(with_image(digest))[0] for digest in ("cat", "dog", "cat")]
    assert [final.cached_tokens for final in finals] == [0, 20, 60]


def test_image_is_prefilled_in_one_piece():
    bench = Bench(prefill_tokens=8)
    bench.run(with_image("cat"))
    assert [entry.position for [entry] in bench.runner.steps] == [0, 8, 16, 20, 50, 58]


def test_request_too_large_for_memory_fails_alone():
    bench = Bench(capacity=100, prefill_tokens=20, mixed_prefill_tokens=20)
    small, large = request("small", 30), request("x" * 150)
    fine, failed = bench.run(small, large)
    assert (fine.finish, bench.texts[small]) == ("length", expected(small))
    assert isinstance(failed.error, ContextOverflowError)


def test_failed_pass_ends_its_requests_and_the_next_works():
    bench = Bench()
    bench.runner.failures.append(MemoryError("no room"))
    first, second = bench.run(request("a"), request("b"))
    assert "no room" in str(first.error) and first.error is not second.error
    assert bench.runner.slots == {}
    assert bench.run(request("a"))[0].finish == "length"


_PROMPTS = st.lists(st.sampled_from(["a" * 20, "b" * 7, "c"]), min_size=1, max_size=3).map("".join)


@given(
    arrivals=st.lists(
        st.tuples(_PROMPTS, st.integers(1, 12), st.integers(0, 3), st.booleans()), max_size=10
    ),
    capacity=st.integers(72, 300),
    can_rewind=st.booleans(),
    prefill_tokens=st.integers(1, 30),
    prefix_cache_bytes=st.integers(0, 150),
)
def test_any_schedule_gives_each_request_its_own_text(
    arrivals, capacity, can_rewind, prefill_tokens, prefix_cache_bytes
):
    steps = {"prefill_tokens": prefill_tokens, "mixed_prefill_tokens": prefill_tokens}
    bench = Bench(capacity, can_rewind, slots=5, prefix_cache_bytes=prefix_cache_bytes, **steps)
    for prompt, tokens, delay, abandoned in arrivals:
        bench.add(asked := request(prompt, tokens))
        for _ in range(delay):
            if len(bench.finals) < len(bench.texts):
                bench.step()
        if abandoned and asked not in bench.finals:
            bench.scheduler.abort(asked)
            del bench.texts[asked]
    bench.run()
    assert bench.texts == {asked: expected(asked) for asked in bench.texts}
    assert sum(map(len, bench.runner.slots.values())) <= prefix_cache_bytes


def finishing_steps(bench, *requests):
    """For each request, the steps that it took from now."""
    bench.add(*requests)
    start, steps = len(bench.runner.steps), {}
    while len(steps) < len(requests):
        bench.step()
        for asked in bench.finals.keys() & set(requests) - steps.keys():
            steps[asked] = len(bench.runner.steps) - start
    return [steps[asked] for asked in requests]


@pytest.mark.parametrize("is_under_way", [False, True])
def test_short_request_does_not_wait_for_a_long_prefill(is_under_way):
    bench, long, short = Bench(prefill_tokens=128), request("x" * 1700), request("Is fire hot?", 8)
    bench.add(long)
    if is_under_way:
        bench.step()
    assert finishing_steps(bench, short) == [8]
    assert sum(len(entry.tokens) for step in bench.runner.steps[-8:] for entry in step) == 12 + 7
    bench.run()
    assert bench.texts[long] == expected(long) and bench.runner.tokens_run == 1703 + 19


def test_long_prefill_is_not_starved_by_short_requests():
    bench = Bench(prefill_tokens=128)
    bench.add(long := request("x" * 1700, 1))
    for number in range(32 + 1700 // 32):
        bench.add(request(f"{number:>60}"[::-1], 1))
        bench.step()
    assert long in bench.finals and len(bench.finals) > 60


def test_cache_that_cannot_be_set_aside_is_dropped_and_the_reply_delivered():
    bench = Bench()
    bench.runner.size_of = Mock(side_effect=[MemoryError(), 5])
    assert [final.finish for final in bench.run(request("a"), request("b"))] == ["length"] * 2
    assert len(bench.runner.slots) == 1
