"""The examples of each page run, in order. Small models stand in for the ones that they name."""

import re

import pytest

from langchain_localllm import DecisionModel, Reranker
from langchain_localllm._langchain.base import LocalModel
from tests.support import pictures
from tests.support.models import EMBEDDER, LARGE, RERANKER, SEEING, SMALL, checkpoint, gguf
from tests.support.processes import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "mlx.md")  # It needs MLX, so tests/mlx runs it.


def cases():
    for page in PAGES:
        blocks = BLOCK.findall(page.read_text("utf-8"))
        # The small model would call an agent's tool for ever.
        if simple := [code for code in blocks if "create_agent(" not in code]:
            marks = [pytest.mark.slow] if page.name == "images.md" else []
            yield pytest.param(simple, SMALL, id=page.name, marks=marks)
        if simple != blocks:
            yield pytest.param(blocks, LARGE, id=f"{page.name}-agents", marks=pytest.mark.slow)


@pytest.mark.parametrize(("blocks", "repo"), list(cases()))
def test_examples(blocks, repo, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures.word("STOP").save("sign.png")
    stand_ins = {
        f'load_chat_model("{LARGE}"': f"load_chat_model({str(gguf(repo))!r}",
        f'"{LARGE}"': repr(str(checkpoint(SMALL))),
        f'"{EMBEDDER}"': repr(str(checkpoint(EMBEDDER))),
        f'"{RERANKER}"': repr(str(checkpoint(RERANKER))),
        '"localllm:model.gguf"': repr(f"localllm:{gguf(SMALL)}"),
        f'"{SEEING}"': repr(str(pictures.one_tile())),
        '"model.gguf"': repr(str(gguf(SMALL))),
    }
    names = {"__name__": "example"}
    for code in blocks:
        for named, stand_in in stand_ins.items():
            code = code.replace(named, stand_in)
        exec(code, names)
        assert capsys.readouterr().out.strip()
    for value in names.values():
        if isinstance(value, LocalModel | Reranker | DecisionModel):
            value.close()
