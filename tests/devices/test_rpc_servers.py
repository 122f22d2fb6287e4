"""`rpc_servers`: a model on other processes' devices, and what happens when those fail."""

import socket
import threading

import pytest
from langchain_core.exceptions import ModelConnectionError, ModelInvalidRequestError

from langchain_localllm import LlamaCpp
from langchain_localllm._engines.llama_cpp import devices, rpc
from langchain_localllm._engines.llama_cpp.planning import GPU_MARGIN, MIB
from tests.devices.test_offload import EXACT, GREEDY, ON_CPU, assert_close, plan_of
from tests.support.engines import info
from tests.support.models import SMALL, gguf
from tests.support.processes import assert_runs
from tests.support.rpc import load_plugin, server
from tests.support.tiny import tiny_gguf

PROMPT = "The capital of France is"


@pytest.fixture(autouse=True)
def no_local_gpu(monkeypatch):
    load_plugin()
    monkeypatch.setattr(devices, "local_gpus", list)
    monkeypatch.delenv("LLAMA_GRAPH_REUSE_DISABLE", raising=False)
    monkeypatch.setattr(rpc, "_TIMEOUT_SECONDS", 2)


@pytest.fixture
def port():
    """A socket on a loopback port that nothing else can take."""
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening


def address_of(reserved):
    return "{}:{}".format(*reserved.getsockname())


def test_model_larger_than_one_server_is_split_over_two(monkeypatch):
    options = {"model": gguf(SMALL, "f32"), **EXACT, **GREEDY}
    with LlamaCpp(**options, **ON_CPU) as cpu:
        expected = info(cpu, PROMPT)
    monkeypatch.setattr(devices, "reported_free_bytes", lambda gpu: GPU_MARGIN + 450 * MIB)
    with server() as one, server() as other:
        with LlamaCpp(**options, rpc_servers=[one.address, other.address]) as llm:
            assert_close(expected, info(llm, PROMPT))
            plan = plan_of(llm)
            held = [process.memory_info().rss for process in (one, other)]
        assert len(plan.devices) == 2 and "CPU" not in plan.devices
        assert min(held) > 150 * MIB and sum(held) == pytest.approx(plan.gpu_bytes, rel=0.2)


def test_server_holds_one_model_and_is_free_after_close():
    with server() as one:
        options = {"rpc_servers": [one.address], **GREEDY}
        with (
            LlamaCpp(model=tiny_gguf("llama"), **options) as first,
            LlamaCpp(model=tiny_gguf("llama"), **options) as twin,
            LlamaCpp(model=tiny_gguf("llama"), **GREEDY) as local,
        ):
            with pytest.raises(ModelInvalidRequestError, match=r"holds a model.*close\(\)"):
                LlamaCpp(model=tiny_gguf("lfm2"), **options)
            assert_close(info(local, "Hi"), info(first, "Hi"), tolerance=0.05)
            assert twin.invoke("Ho") and plan_of(local).devices == ("CPU",)
        rpc._check_answers(one.address)
        with LlamaCpp(model=tiny_gguf("lfm2"), **options) as second:
            assert second.invoke("Hi")


def test_failed_load_frees_its_server_though_its_error_is_kept():
    with server() as one:
        options = {"model": tiny_gguf("lfm2"), "rpc_servers": [one.address]}
        with pytest.raises(ModelInvalidRequestError, match="draft_model") as _kept:
            LlamaCpp(**options, draft_model=tiny_gguf("lfm2"))
        rpc._check_answers(one.address)


def test_unreachable_server_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ModelConnectionError, match=f"{address_of(reserved)} does not answer"):
            LlamaCpp(model=tiny_gguf("llama"), rpc_servers=[address_of(reserved)])


def test_server_that_another_client_holds_is_an_error_and_no_hang():
    with server() as one, socket.create_connection(one.address.split(":")) as client:
        with pytest.raises(ModelConnectionError, match="no other program"):
            LlamaCpp(model=tiny_gguf("llama"), rpc_servers=[one.address])
        client.close()
        LlamaCpp(model=tiny_gguf("llama"), rpc_servers=[one.address]).close()


def test_server_of_another_protocol_is_named(port):
    def answer_wrongly():
        for _ in range(2):
            with port.accept()[0] as client:
                client.recv(1024)
                client.sendall(b"Not an RPC server.\n")

    threading.Thread(target=answer_wrongly, daemon=True).start()
    with pytest.raises(ModelConnectionError, match=r"cannot use the RPC server.*Build it"):
        LlamaCpp(model=tiny_gguf("llama"), rpc_servers=[address_of(port)])


_DEATHS = {
    "while idle": """
        llm = LlamaCpp(**remote)
        llm.invoke("Hi")
        one.kill(), one.wait()
        attempt = lambda: llm.invoke("Ho")
    """,
    "in mid-stream": """
        llm = LlamaCpp(**remote)
        next(stream := llm.stream("Hi", max_tokens=2000, ignore_eos=True))
        one.kill(), one.wait()
        attempt = lambda: list(stream)
    """,
    "before close": """
        llm = LlamaCpp(**remote)
        one.kill(), one.wait()
        llm.close()
        attempt = lambda: LlamaCpp(**remote)
    """,
    "in the load": """
        from langchain_localllm._engines.llama_cpp import placement
        plan_for = placement.plan_for
        placement.plan_for = lambda *a: (one.kill(), one.wait(), plan_for(*a))[-1]
        attempt = lambda: LlamaCpp(**remote)
    """,
}


@pytest.mark.parametrize("moment", _DEATHS)
def test_server_that_dies_fails_its_callers_and_the_program_goes_on(moment, tmp_path):
    start = f"""
        import pytest
        from langchain_core.exceptions import ModelError
        from langchain_localllm import LlamaCpp
        from tests.support import rpc
        rpc.load_plugin()
        one = (running := rpc.server()).__enter__()
        options = dict(model={str(tiny_gguf("llama"))!r}, max_tokens=4, temperature=0)
        remote = dict(options, rpc_servers=[one.address], prefix_cache_dir={str(tmp_path)!r})
        local = LlamaCpp(**options)
        text = local.invoke("Hi")
    """
    end = """
        for call in (attempt, lambda: LlamaCpp(**remote)):
            with pytest.raises(ModelError, match="RPC server was lost"):
                call()
        assert local.invoke("Hi") == text
    """
    assert_runs(start, _DEATHS[moment], end, timeout=90)
