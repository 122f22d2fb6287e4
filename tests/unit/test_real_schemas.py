"""Real JSON Schemas with labelled instances, and the tools of real MCP servers.

`pytest -s -m slow tests/unit/test_real_schemas.py` prints the figures that the manual gives.
"""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
from langchain_core.exceptions import ModelInvalidRequestError

from tests.support.calls import NATIVE, calls_of, written_call
from tests.support.instances import as_answer, as_call
from tests.support.scripted import Script, scripted_chat


def files_in(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set.")
    paths = sorted(Path(os.environ[variable]).glob("*.json"))
    assert paths
    return {path.stem: json.loads(path.read_bytes()) for path in paths}


@pytest.fixture
def chat(monkeypatch):
    monkeypatch.setattr(Script, "context_length", 2**20)  # A token is one byte.
    with scripted_chat(NATIVE, "", temperature=0) as model:
        yield model


@pytest.mark.filterwarnings("ignore:A call was cut off", "ignore:A call was ended")
@pytest.mark.parametrize("step", [30, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("write", [as_answer, as_call])
def test_valid_instances_come_out_as_written_and_invalid_ones_never(chat, write, step):
    counts, changed, leaked = Counter(), [], []
    for name, case in list(files_in("SCHEMAS_DIR").items())[::step]:
        # A tool's arguments are an object.
        tests = [t for t in case["tests"] if write is as_answer or isinstance(t["data"], dict)]
        counts["schemas"] += bool(tests)
        for test in tests:
            try:
                is_unchanged = write(chat, case["schema"], test["data"]) == test["data"]
            except ModelInvalidRequestError:
                is_unchanged = False
            counts["valid" if test["valid"] else "invalid"] += 1
            if is_unchanged != test["valid"]:
                (changed if test["valid"] else leaked).append(name)
    print(f"\n{write.__name__}: {dict(counts)}, changed: {changed}, leaked: {leaked}")
    assert len(changed) <= counts["valid"] / 100 and not leaked


def test_mcp_tools_bind_alone_and_a_server_at_a_time(chat):
    ping = {"name": "ping", "parameters": {}}
    chat.script.replies[0] = written_call("ping", {})
    for listed in files_in("MCP_TOOLS_DIR").values():
        tools = [{"name": tool["name"], "parameters": tool["inputSchema"]} for tool in listed]
        for bound in [tools, *([tool] for tool in tools)]:
            assert calls_of(chat.bind_tools([*bound, ping]).invoke("Go.")) == [("ping", {})]


def test_notion_takes_a_parent_that_has_only_an_id(chat):
    [tool] = [t for t in files_in("MCP_TOOLS_DIR")["notion"] if t["name"] == "API-post-page"]
    value = {"parent": {"page_id": "5c6a2821-6bb1-4a7e-b6e1-c50111515c3d"}, "properties": {}}
    assert as_call(chat, tool["inputSchema"], value) == value
