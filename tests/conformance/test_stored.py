"""What users have stored with any release opens in this one, and answers."""

import pickle
import pickletools
import re
import sys
from pathlib import Path

import pytest
from langchain_core.load import dumps, loads
from langchain_core.runnables import RunnableBinding

from tests.stored import make

RELEASES = [path for path in (Path(__file__).parents[1] / "stored").glob("*.*") if path.is_dir()]
LOOP = "Sam, Tom, Sam, Tom, Sam, Tom, Sam, Tom,"


@pytest.fixture(autouse=True)
def model_files(engine, tmp_path, monkeypatch):
    engine.hold()
    for name, path in make.files(engine).items():
        (tmp_path / name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


def undumped(engine, text):
    allowed = [engine.llm_class, engine.chat_class, RunnableBinding]
    return loads(
        text, allowed_objects=allowed, valid_namespaces=engine.llm_class.get_lc_namespace()[:1]
    )


def upgraded(text):
    """By the manual's own code."""
    manual = (Path(__file__).parents[2] / "docs" / "loading.md").read_text("utf-8")
    names = {"text": text}
    exec(re.search(r"```python\n(import json\n.*?)```", manual, re.DOTALL)[1], names)
    return names["text"]


def assert_all_answer(engine, found):
    assert found["llm"].stop_on_repetition is True and type(found["chat"]) is engine.chat_class
    assert found["loops"].invoke(LOOP) == " Sam, Tom," * 2
    assert found["chat"].invoke("Hi", max_tokens=2).usage_metadata["output_tokens"] == 2
    assert found["bound"].invoke("Weather in Oslo?").tool_calls[0]["name"] == "get_weather"
    if "structured" in found:
        assert list(found["structured"].invoke("Weather in Oslo?")) == ["city"]
    if "hub" in found:
        assert found["hub"].invoke(LOOP, max_tokens=2) == " Sam,"
    if "embeddings" in found:
        assert any(found["embeddings"].embed_query("Oslo"))
    close_all(found)


def close_all(found):
    for stored in found.values():
        getattr(stored, "first", stored).close()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_pickles_and_dumps_of_a_release(engine, release):
    if not (stored := release / f"{engine.name}.pickle").exists():
        pytest.skip("That release did not have this engine.")
    assert_all_answer(engine, pickle.loads(stored.read_bytes()))
    assert_all_answer(engine, undumped(engine, upgraded(stored.with_suffix(".json").read_text())))


@pytest.mark.short
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_pickles_of_a_release_open_without_starting_the_engine_again(engine, release):
    if not (stored := release / f"{engine.name}.pickle").exists():
        pytest.skip("That release did not have this engine.")
    if sys.platform == "win32" and b"PosixPath" in stored.read_bytes():
        pytest.skip("It was stored on Linux with a `Path`, which Python opens only there.")
    found = pickle.loads(stored.read_bytes())
    assert type(found["chat"]) is engine.chat_class and found["llm"].stop_on_repetition is True
    assert type(found["chat"]).model_fields.keys() <= vars(found["chat"]).keys()


def test_pickles_name_nothing_private_and_dumps_leave_nothing_out(engine):
    found = make.models(engine)
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(found))]
    assert {w for w in words if str(w).startswith("langchain_localllm")} == {"langchain_localllm"}
    copied = pickle.loads(pickle.dumps(found))
    assert copied["loops"] == found["loops"] and copied["structured"].last.name
    assert (
        undumped(engine, dumps(found["loops"])).stop_on_repetition.model_dump().items()
        >= make.LOOPS.items()
    )
    close_all(found)
