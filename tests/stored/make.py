"""Stores each class as this release pickles and dumps it, for all later releases to open.

Run it once for a release in each test environment, from a folder of no consequence such as
/models, since a pickle holds the path of its model: python make.py OUT_FOLDER
"""

import pickle
import shutil
import sys
from pathlib import Path

from langchain_core.load import dumps

import langchain_localllm as local
from tests.support.calls import WEATHER
from tests.support.engines import ENGINES
from tests.support.ggml import llama_of_2023
from tests.support.models import EMBEDDER, SMALL, gguf

LOOPS = {"repeats": 2, "min_tokens": 8}


def files(engine):
    """What the stored models call their files."""
    own = {f"{engine.name}-model": lambda: Path(engine.model())}
    embedders = {"llamacpp": lambda: gguf(EMBEDDER, "f32"), "ctransformers": llama_of_2023}
    if engine.name in embedders:
        own[f"{engine.name}-embedder"] = embedders[engine.name]
    return {name: find() for name, find in own.items()}


def models(engine):
    options = {**engine.load_options(), "model": f"{engine.name}-model", "temperature": 0}
    chat = engine.chat_class(**options, **engine.chat_options, max_tokens=60)
    llm = engine.llm_class(**options, max_tokens=40, stop_on_repetition=True)
    found = {
        "llm": llm,
        "loops": llm.model_copy(update={"stop_on_repetition": local.RepetitionLimits(**LOOPS)}),
        "chat": chat,
        "bound": chat.bind_tools([WEATHER], tool_choice="get_weather"),
        "structured": chat.with_structured_output(WEATHER, method="function_calling"),
    }
    if engine.name == "llamacpp":
        found["embeddings"] = local.LlamaCppEmbeddings(model="llamacpp-embedder")
    if engine.name == "transformers":
        found["hub"] = engine.llm_class(model=SMALL, temperature=0, max_tokens=40)
        found["embeddings"] = local.HuggingFaceEmbeddings(model=EMBEDDER)
    if engine.name == "ctransformers":
        found["embeddings"] = local.CTransformersEmbeddings(
            model="ctransformers-embedder", model_type="llama"
        )
    return found


def main(out):
    for engine in ENGINES:
        for name, path in files(engine).items():
            if not Path(name).exists():
                (shutil.copytree if path.is_dir() else shutil.copy)(path, name)
        found = models(engine)
        (out / f"{engine.name}.pickle").write_bytes(pickle.dumps(found))
        # LangChain dumps no embeddings, and no parser from outside its own packages.
        dumped = {name: found[name] for name in found if name not in ("embeddings", "structured")}
        (out / f"{engine.name}.json").write_text(dumps(dumped) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
