"""Every cookbook script runs on a real model."""

import ast
import json
import os
import re
import signal
import sqlite3

import pytest

from cookbook import (
    agent,
    approval,
    chain,
    extraction,
    folder_qa,
    handler,
    many_tools,
    rag,
    receipt,
    records,
    summary,
)
from tests.support import pictures
from tests.support.models import (
    CACHE,
    EMBEDDER,
    LARGE,
    NATIVE_TOOLS,
    NO_TEMPLATE,
    REASONING,
    RERANKER,
    SMALL,
    checkpoint,
    gguf,
)
from tests.support.processes import assert_runs, run_python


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


@pytest.fixture
def notes(tmp_path):
    house = "# House\n\nRecycling is collected on Thursdays.\n\nThe boiler is in the cellar.\n"
    house += "The spare key is under the blue flowerpot.\n"
    (tmp_path / "house.md").write_text(house, "utf-8-sig", newline="\r\n")
    (tmp_path / "bread.txt").write_text("The key to a good loaf is a hot oven.")
    return tmp_path


@pytest.mark.slow
def test_folder_qa_quotes_its_source(output_of, notes):
    models = gguf(NATIVE_TOOLS), checkpoint(RERANKER)
    answer, evidence, *_ = output_of(folder_qa, notes, "Where is the spare key?", *models).split(
        "\n"
    )
    file, line, quotation = evidence.split(":", 2)
    quotation, lines = ast.literal_eval(quotation.strip()), (notes / file).read_text().split("\n")
    assert "flowerpot" in answer and "flowerpot" in quotation
    assert quotation.split("\n")[0] in lines[int(line) - 1]


def test_folder_qa_says_when_the_documents_do_not_know(output_of, notes):
    output = output_of(folder_qa, notes, "Who wrote Hamlet?", gguf(SMALL), checkpoint(RERANKER))
    assert output.strip() == folder_qa.NOT_FOUND


def rows_in(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def test_records_sets_unsure_rows_aside_and_redoes_none(output_of, tmp_path, requests):
    texts = [extraction.DOCUMENTS[0], "What a lovely day."]
    for count in (1, 2):
        (file := tmp_path / "texts.txt").write_text("\n".join(texts[:count]))
        output_of(records, file, tmp_path, gguf(SMALL))
    assert len(requests) == 2
    rows = {row["text"]: row for name in ("sure", "unsure") for row in rows_in(tmp_path, name)}
    assert rows[texts[0]]["record"]["city"] == "Bergen"
    assert rows[texts[1]] in rows_in(tmp_path, "unsure")
    assert rows[texts[0]]["confidence"] > rows[texts[1]]["confidence"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="It sends SIGKILL.")
def test_records_goes_on_after_a_kill(tmp_path):
    texts = [f"Order {n}" for n in range(1000)]
    (file := tmp_path / "texts.txt").write_text("\n".join(texts))
    setup = """
        import os
        from cookbook import records
        from tests.support.calls import PLAIN
        from tests.support.scripted import scripted_chat
        chat = scripted_chat(PLAIN, '{"city": "A", "product": "B", "quantity": 1}')
        records.load_chat_model = lambda _, **options: chat.model_copy(update=options)
        prompts, row_of = chat.script.prompts, records.row_of
    """
    kill = "records.row_of = lambda r: row_of(r) if len(prompts) < 400 else os.kill(os.getpid(), 9)"
    run = f"records.main({str(file)!r}, {str(tmp_path)!r}); print(len(prompts))"
    assert run_python(setup, kill, run).returncode == -signal.SIGKILL
    [[saved]] = sqlite3.connect(tmp_path / "progress.db").execute("SELECT COUNT(*) FROM done")
    assert 0 < saved < 400
    assert int(assert_runs(setup, run).stdout.split()[-1]) == 1000 - saved
    assert [row["text"] for row in rows_in(tmp_path, "sure")] == texts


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
def test_many_tools_stays_warm(output_of):
    _, first, second = output_of(many_tools, gguf(REASONING)).split("You:")
    cached = [int(count) for count in re.findall(r"\((\d+) of \d+ tokens cached", first)]
    assert len(cached) >= 3 and min(cached) > 300 and "21%" in first
    if "tool_search" not in second:
        pytest.xfail("The second question is answered without a search.")
    assert "16 dB" in second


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
