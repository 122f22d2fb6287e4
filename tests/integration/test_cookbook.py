"""Every cookbook script runs on a real model."""

import os

import pytest

from cookbook import agent, approval, chain, extraction, handler, rag, receipt, summary
from tests.support import pictures
from tests.support.models import (
    CACHE,
    EMBEDDER,
    LARGE,
    NATIVE_TOOLS,
    NO_TEMPLATE,
    RERANKER,
    SMALL,
    checkpoint,
    gguf,
)
from tests.support.processes import assert_runs


@pytest.fixture
def output_of(capsys):
    def run(script, *models):
        script.main(*map(str, models or [gguf(SMALL)]))
        return capsys.readouterr().out

    return run


def test_chain(output_of):
    assert "ice" in output_of(chain)


def test_extraction(output_of):
    lines = output_of(extraction).splitlines()
    assert [line[:6] for line in lines] == ["Order("] * 3 and "Bergen" in lines[0]


@pytest.mark.slow
def test_receipt(output_of, tmp_path):
    lines = "CORNER BAKERY\n\nBread  3.20\nMilk  1.55\n\nTOTAL  4.75"
    pictures.word(lines, 44).save(file := tmp_path / "receipt.png")
    output = output_of(receipt, file, pictures.one_tile())
    assert "corner bakery" in output.lower() and "total=4.75" in output


def test_rag(output_of):
    assert "flowerpot" in output_of(rag, gguf(SMALL), checkpoint(EMBEDDER), checkpoint(RERANKER))


def test_summary(output_of):
    kept = [int(line.split()[0]) for line in output_of(summary).splitlines()]
    assert kept[:2] == [2, 4] and len(kept) == 5 and kept != sorted(kept)


def test_handler_stops_a_loop(output_of):
    assert 10 < output_of(handler, checkpoint(NO_TEMPLATE)).count("Row the boat") < 20


@pytest.mark.parametrize("build", [gguf, pytest.param(checkpoint, marks=pytest.mark.slow)])
def test_agent(output_of, build):
    tool, answer = output_of(agent, build(NATIVE_TOOLS)).split("Agent:")
    assert tool.split()[-2] in answer


@pytest.mark.slow
def test_approval(output_of, monkeypatch):
    answers = iter("yn")
    monkeypatch.setattr("builtins.input", lambda question: print(question) or next(answers))
    output = output_of(approval, gguf(LARGE))
    assert output.index("Allow book_table") < output.index("Booked a table for 4.")
    assert "5172" in output.split("again?")[1]


@pytest.mark.slow
def test_ray_answers_each_row_from_two_processes(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HOME

    model = gguf(SMALL)
    # Without this file Ray asks the clouds' metadata addresses, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    moved_home = {"HOME": tmp_path, "HF_HOME": HF_HOME, "LOCALLLM_TEST_CACHE": CACHE}
    on_loopback = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
    for name, value in {**moved_home, **on_loopback, "RAY_ADDRESS": "local"}.items():
        monkeypatch.setenv(name, str(value))
    script = f"""
        import ray
        from cookbook import ray_replicas
        ray.init(num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1")
        ray.data.DataContext.get_current().wait_for_min_actors_s = 300
        ray_replicas.main({str(model)!r})
        ray.shutdown()
    """
    lines = assert_runs(script, timeout=900).stdout.splitlines()
    rows = [line.split("\t") for line in lines if line.count("\t") == 2]
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
    capitals |= {"Spain": "Madrid", "Germany": "Berlin", "Russia": "Moscow", "Greece": "Athens"}
    assert sorted(country for _, country, _ in rows) == sorted(capitals)
    assert all(capitals[country] in answer for _, country, answer in rows)
    assert len({int(worker) for worker, _, _ in rows} - {os.getpid()}) == 2
