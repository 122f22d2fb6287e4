"""The pool: sharing, one load at a time, idle models, eviction and exit."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from langchain_localllm._runtime.loaded import MemoryPlan
from langchain_localllm._runtime.pool import ModelPool
from langchain_localllm._runtime.shared_embedder import SharedEmbedder
from langchain_localllm._runtime.worker import Worker
from tests.support.processes import until
from tests.support.scripted import ByteVocabulary, Script, ScriptedLLM

HOUR = 3600


class Holder:
    pass


class SizedScript(Script):
    """Serves as a language model or as an embedder, and counts its loads."""

    def __init__(self, kind, size_bytes=100):
        super().__init__(["ok"], ByteVocabulary())
        self.kind, self.size_bytes, self.loads = kind, size_bytes, 0

    def load(self):
        self.loads, self.closed, self.slots = self.loads + 1, False, {}
        if self.kind is SharedEmbedder:
            return self
        model = super().load()
        return replace(model, info=replace(model.info, memory=MemoryPlan(0, self.size_bytes)))


def acquire(pool, holder, model, keep_alive=None):
    return pool.acquire(holder, model, partial(model.kind, model.load), keep_alive)


@pytest.fixture
def pool():
    yield (pool := ModelPool())
    pool.close_all()


@pytest.fixture(params=[Worker, SharedEmbedder])
def model(request):
    return SizedScript(request.param)


def test_holders_share_one_load_and_the_last_frees_it(pool, model):
    first, second = Holder(), Holder()
    assert acquire(pool, first, model).model is acquire(pool, second, model).model
    pool.release(first), pool.release(first)
    assert not model.closed and pool.lease(first) is None and pool.lease(second)
    pool.release(second)
    assert model.closed and model.loads == 1


def test_lease_keeps_the_model_of_a_dropped_holder(pool, model):
    lease = acquire(pool, Holder(), model)
    pool.wait_for_closing_models()
    assert not model.closed
    del lease
    pool.wait_for_closing_models()
    assert model.closed


def test_release_stops_a_busy_language_model_but_lets_an_embedder_finish(pool, model):
    lease = acquire(pool, holder := Holder(), model)
    pool.release(holder)
    assert model.closed == (model.kind is Worker)
    del lease
    assert model.closed


def test_models_of_all_kinds_load_one_at_a_time_and_once(pool):
    models, overlaps, loading = [SizedScript(Worker), SizedScript(SharedEmbedder)], [], []

    def slowly(load):
        loading.append(load)
        time.sleep(0.05)
        overlaps.append(len(loading))
        return loading.pop()()

    for model in models:
        model.load = partial(slowly, model.load)
    with ThreadPoolExecutor(6) as threads:
        leases = list(threads.map(lambda model: acquire(pool, Holder(), model), models * 3))
    assert overlaps == [1, 1] and len({lease.model for lease in leases}) == 2


def test_failed_load_raises_and_is_tried_again(pool, model):
    with pytest.raises(ZeroDivisionError):
        pool.acquire(holder := Holder(), model, partial(model.kind, lambda: 1 / 0))
    assert pool.lease(holder) is None and acquire(pool, holder, model).model.is_usable


def test_idle_model_is_unloaded_once_every_keep_alive_has_run_out(pool, model):
    short, long = Holder(), Holder()
    acquire(pool, short, model, HOUR)
    lease = acquire(pool, long, model, 3 * HOUR)
    assert pool.unload_idle(time.monotonic() + 9 * HOUR) == pytest.approx(HOUR, abs=1)
    del lease
    assert pool.unload_idle(time.monotonic() + 2 * HOUR) == pytest.approx(HOUR, abs=60)
    assert pool.lease(short) is None and not model.closed
    assert pool.unload_idle(time.monotonic() + 4 * HOUR) is None
    until(lambda: model.closed)


def test_one_timer_serves_all_holders_and_wakes_for_a_shorter_wait(pool, monkeypatch):
    monkeypatch.setattr("langchain_localllm._runtime.pool._MAX_TIMER_SLEEP", HOUR)
    before, holders = set(threading.enumerate()), [Holder(), Holder()]
    patient, brief = SizedScript(SharedEmbedder), SizedScript(SharedEmbedder)
    acquire(pool, holders[0], patient, HOUR), acquire(pool, holders[1], brief, 0)
    [timer] = set(threading.enumerate()) - before
    until(lambda: brief.closed)
    assert not patient.closed
    pool.release(holders[0]), acquire(pool, holders[1], brief, 0)
    until(lambda: brief.closed and not timer.is_alive())


def test_eviction_takes_the_least_recently_used_and_never_a_busy_model(pool):
    kinds, sizes = [Worker, Worker, SharedEmbedder, Worker, Worker], [100, 0, 100, 100, 100]
    models, holders = list(map(SizedScript, kinds, sizes)), [Holder() for _ in kinds]
    _busy = acquire(pool, holders[0], models[0])
    for index in (1, 4, 3, 2, 4):
        acquire(pool, holders[index], models[index])
        time.sleep(0.02)  # Windows' clock is coarse.
    for needed, freed, closed in [(0, 0, []), (1, 100, [3]), (100, 100, [2, 3])]:
        assert pool.evict(needed) == freed
        assert [index for index, model in enumerate(models) if model.closed] == closed
    assert pool.evict(10**9) == 100 and [model.closed for model in models[:2]] == [False, False]


def test_eviction_can_be_limited_to_some_holders_models(pool, model):
    other, holders = SizedScript(Worker), [Holder(), Holder()]
    acquire(pool, holders[0], other), acquire(pool, holders[1], model)
    assert pool.evict(10**9, [holders[1], Holder()]) == 100 and model.closed and not other.closed


def test_status_is_no_use_of_the_model(pool, model):
    lease = acquire(pool, holder := Holder(), model)
    assert pool.status(holder).is_busy and pool.status(holder).size_bytes == 100
    del lease
    until(lambda: pool.status(holder).idle_seconds > 0.05)
    pool.evict(1)
    assert pool.status(holder) is None


def test_evicted_model_loads_again_for_its_next_call(pool, monkeypatch):
    monkeypatch.setattr("langchain_localllm._session.session.POOL", pool)
    with ScriptedLLM(model="scripted", script=(script := SizedScript(Worker))) as llm:
        stream = llm.stream("Hi")
        assert next(stream) == "o" and pool.evict(1) == 0 and "".join(stream) == "k"
        assert pool.evict(1) == 100 and script.closed
        assert llm.invoke("Hi") == "ok" and script.loads == 2


def test_close_all_frees_every_model_though_it_is_busy(pool):
    models = [SizedScript(Worker), SizedScript(SharedEmbedder)]
    _leases = [acquire(pool, Holder(), model) for model in models]
    pool.close_all()
    assert [model.closed for model in models] == [True, True]
