"""Any order of adding, stepping, aborting, failing and closing keeps the scheduler's promises."""

from dataclasses import replace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Lora, Request, SamplingParams, StopConditions
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support.scripted import CONFIG, ByteVocabulary, ChecksumRunner

_PARTS = st.sampled_from([b"a" * 20, b"abcab" * 4, b"b" * 7, b"c"])
_PROMPTS = st.lists(_PARTS, min_size=1, max_size=3).map(b"".join)


class Repeating(ChecksumRunner):
    """It mostly copies earlier text, so that drafts are made, and sometimes they miss."""

    @staticmethod
    def next_token(tokens):
        checksum = hash(tuple(tokens))
        return tokens[-5] if len(tokens) > 5 and checksum % 4 else ord("a") + checksum % 3


def own_text(request):
    tokens = list(request.prompt.tokens)
    for _ in range(request.stopping.max_tokens):
        tokens.append(Repeating.next_token(tokens))
    return bytes(tokens[len(request.prompt) :]).decode()


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(110, 400),
        rewinds=st.booleans(),
        mixes=st.booleans(),
        step=st.integers(1, 40),
        prefix_cache_bytes=st.integers(0, 200),
        slots=st.integers(3, 7),
    )
    def start(self, capacity, rewinds, mixes, step, prefix_cache_bytes, slots):
        config = replace(
            CONFIG, max_running=3, slots=slots, prefix_cache_bytes=prefix_cache_bytes,
            prefill_tokens=step, mixed_prefill_tokens=step, max_speculating=2 * rewinds,
            needs_snapshots=not rewinds, mixes_lengths=mixes,
        )  # fmt: skip
        self.runner = Repeating(config, capacity=capacity, can_rewind=rewinds)
        self.scheduler = Scheduler(self.runner, ByteVocabulary())
        self.open = {}

    @rule(prompt=_PROMPTS, tokens=st.integers(1, 14), lora=st.sampled_from([None, Lora("a", "1")]))
    def add(self, prompt, tokens, lora):
        request = Request(
            Prompt(prompt), SamplingParams(temperature=0), StopConditions(tokens), lora=lora
        )
        self.open[request] = ""
        self.scheduler.add(request)

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 6), fails=st.sampled_from([False] * 4 + [True]))
    def step(self, count, fails):
        if fails:
            self.runner.failures.append(MemoryError("injected"))
        for _ in range(count):
            for request, delta in self.scheduler.step() if self.open else ():
                self.open[request] += delta.text  # A KeyError if it has already ended.
                assert own_text(request).startswith(self.open[request])
                if delta.error:
                    assert "injected" in str(delta.error)
                    del self.open[request]
                elif delta.finish:
                    assert self.open.pop(request) == own_text(request)

    @precondition(lambda self: self.open)
    @rule(index=st.integers(0, 9))
    def abort(self, index):
        request = list(self.open)[index % len(self.open)]
        self.scheduler.abort(request)
        del self.open[request]

    @rule()
    def close_and_load_again(self):
        self.scheduler.close()
        old = self.runner
        assert old.closed
        self.runner = Repeating(old.config, capacity=old.capacity, can_rewind=old.can_rewind)
        self.scheduler, self.open = Scheduler(self.runner, ByteVocabulary()), {}

    @invariant()
    def each_slot_is_accounted_for_once(self):
        slots = self.scheduler._cache
        places = [*slots._free, *slots._idle_sizes, *self.scheduler._running]
        assert sorted(places) == list(range(self.runner.config.slots))
        assert {slot: held for slot, held in slots.keys.items() if held} == self.runner.slots
        assert slots._planned_snapshots.keys() <= self.scheduler._running.keys()
        idle = sum(len(slots.keys[slot]) for slot in slots._idle_sizes)
        assert idle <= self.runner.config.prefix_cache_bytes

    def teardown(self):
        if hasattr(self, "open"):
            for _ in range(3000):
                self.step(1, fails=False)
            assert not (self.open or self.scheduler._running or self.scheduler._waiting)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=100, stateful_step_count=40)
