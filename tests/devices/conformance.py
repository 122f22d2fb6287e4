"""A pytest plug-in that runs the conformance suite on llama.cpp with two devices."""

import pytest

from tests.support import engines, rpc

# SmolLM2 has no experts, so its feed-forward tensors take their way to the host.
PLACEMENTS = {
    "all": {},
    "some": {"n_gpu_layers": 12},
    "split": {"model_kwargs": {"tensor_split": [1, 1]}},
    "experts": {"override_tensor": "ffn_(up|down|gate)=CPU"},
}
USED = {"all": 1, "some": 2, "split": 2, "experts": 2}
engines.ENGINES[:] = [engines.LLAMA_CPP]  # Now, since conftest.py reads it before any hook runs.


def pytest_addoption(parser):
    parser.addoption("--placement", choices=PLACEMENTS, required=True)


def pytest_configure(config):
    engine, placement = engines.LLAMA_CPP, PLACEMENTS[config.option.placement]
    usual, exact = engine.load_options, engine.exact
    engine.load_options = lambda *repo: {**usual(*repo), **placement}
    engine.exact = lambda: {**exact(), **placement}


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.name == "test_serdes" and PLACEMENTS[config.option.placement]:
            item.add_marker(pytest.mark.skip("Its snapshot is of a model without these options."))


@pytest.fixture(scope="session", autouse=True)
def on_devices(pytestconfig):
    first, _ = rpc.add_gpus()
    with engines.LLAMA_CPP.llm() as llm:
        used = llm._session.lease().info.memory.devices
    assert used[0] == first.name and len(used) == USED[pytestconfig.option.placement]
    yield
    engines.LLAMA_CPP.release()
