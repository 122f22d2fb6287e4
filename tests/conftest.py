import os

import pytest
from hypothesis import settings

from langchain_localllm._runtime.sampling.searches import Searches
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.support.engines import ENGINES
from tests.support.models import NATIVE_TOOLS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Engines spin while they wait for their threads, so workers must not share cores.
share = os.environ.pop("LOCALLLM_TEST_SHARE", None)  # "1/2" is the second of two.
if "PYTEST_XDIST_WORKER" in os.environ:
    share = "{PYTEST_XDIST_WORKER}/{PYTEST_XDIST_WORKER_COUNT}".format_map(os.environ)
if share and hasattr(os, "sched_setaffinity"):
    worker, workers = map(int, share.removeprefix("gw").split("/"))
    cores = sorted(os.sched_getaffinity(0))
    own = cores[worker::workers] or cores
    os.sched_setaffinity(0, own)
    os.environ["OMP_NUM_THREADS"] = str(len(own))

# vLLM and Aphrodite run on the CPU, send nothing, and listen on loopback only.
for package in ("VLLM", "APHRODITE"):
    os.environ |= {f"{package}_NO_USAGE_STATS": "1", f"{package}_HOST_IP": "127.0.0.1"}
if ENGINES[0].name in ("vllm", "aphrodite"):
    os.environ |= {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "APHRODITE_TARGET_DEVICE": "cpu"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        mark = item.get_closest_marker("slow_on")
        if mark and item.callspec.params["engine"].name in mark.args:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("trained") and not ENGINES[0].is_trained:
            item.add_marker(pytest.mark.skip("It needs trained weights."))


@pytest.fixture(scope="session", params=ENGINES, ids=lambda engine: engine.name)
def engine(request):
    yield request.param
    request.param.release()


@pytest.fixture
def llm(engine):
    with engine.llm(max_tokens=12) as model:
        yield model


@pytest.fixture
def chat(engine):
    with engine.chat(max_tokens=12) as model:
        yield model


@pytest.fixture
def granite(engine):
    if not engine.follows_instructions:
        pytest.skip("Granite has no GGML build.")
    with engine.chat(NATIVE_TOOLS, max_tokens=150) as model:
        yield model


@pytest.fixture
def steps(monkeypatch):
    """The batch of every forward pass of our own scheduler from now on."""
    planned, plan = [], Scheduler._schedule

    def recording(self):
        planned.append(plan(self))
        return planned[-1]

    monkeypatch.setattr(Scheduler, "_schedule", recording)
    return planned


@pytest.fixture
def batches(monkeypatch):
    """On any engine: the requests that gained a token, for each step from now on."""
    recorded, step = [], Searches.step

    def recording(self):
        if events := step(self):
            recorded.append({request for request, _ in events})
        return events

    monkeypatch.setattr(Searches, "step", recording)
    return recorded


@pytest.fixture
def requests(monkeypatch):
    """On any engine: the requests that it is given from now on."""
    added, add = [], Searches.add
    monkeypatch.setattr(Searches, "add", lambda self, one: added.append(one) or add(self, one))
    return added
