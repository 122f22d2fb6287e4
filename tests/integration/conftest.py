import pytest

from langchain_localllm._runtime.scheduler import Scheduler
from tests.support.engines import ENGINES


@pytest.fixture(scope="session", params=ENGINES, ids=lambda engine: engine.name)
def engine(request):
    """Its small model stays loaded for all the tests that use it."""
    with request.param.llm():
        yield request.param


@pytest.fixture
def llm(engine):
    with engine.llm(max_tokens=12) as model:
        yield model


@pytest.fixture
def chat(engine):
    with engine.chat(max_tokens=12) as model:
        yield model


@pytest.fixture
def steps(monkeypatch):
    """The feeds of every forward pass from now on: what was really computed."""
    planned, plan = [], Scheduler._plan

    def recording(self):
        planned.append(plan(self))
        return planned[-1]

    monkeypatch.setattr(Scheduler, "_plan", recording)
    return planned
