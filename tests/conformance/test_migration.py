"""Each field of the classes that people move from has its effect here, or is refused by name."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from pydantic import ValidationError

import langchain_localllm as local
from tests.support.engines import (
    APHRODITE,
    CTRANSFORMERS,
    ENGINES,
    LLAMA_CPP,
    TRANSFORMERS,
    VLLM,
    Tokens,
)
from tests.support.models import EMBEDDER, checkpoint, gguf
from tests.support.old_arguments import CASES, Effect, Made, Refusal

_LISTED = json.loads((Path(__file__).parents[1] / "support" / "old_fields.json").read_bytes())
FIELDS = [(cls, name) for cls, names in _LISTED.items() for name in names.split()]
RUNS_ON = {
    **dict.fromkeys(("LlamaCpp", "ChatLlamaCpp", "LlamaCppEmbeddings"), LLAMA_CPP),
    **dict.fromkeys(
        ("HuggingFacePipeline", "ChatHuggingFace", "HuggingFaceEmbeddings"), TRANSFORMERS
    ),
    "VLLM": VLLM,
    "Aphrodite": APHRODITE,
    "CTransformers": CTRANSFORMERS,
}
PROMPT = "The capital of France is"
_REPLACING_MODEL = {"model_path", "model_id", "model_name", "pipeline", "llm"}
_WITHOUT = {}


class NotStarted(Exception):
    """vLLM cannot start with every value on a CPU. tests/serving starts it with those it can."""


def watch_loading(engine, monkeypatch):
    """The arguments that the engine is loaded with from now on."""
    seen = {}

    def spy(owner, name, read, *, goes_on=True):
        original = getattr(owner, name)

        def recording(*args, **kwargs):
            seen.update(read(*args, **kwargs))
            if not goes_on:
                raise NotStarted
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, recording)

    if engine is LLAMA_CPP:
        from langchain_localllm._backends.llama_cpp import native

        spy(native.Weights, "__init__", lambda _self, _path, fields, *_: fields)
        spy(native.Context, "__init__", lambda _self, _weights, fields: fields)
    elif engine is TRANSFORMERS:
        from sentence_transformers import SentenceTransformer

        spy(SentenceTransformer, "__init__", lambda *_, **fields: fields)
        # Its processes take a minute to start. tests/integration starts them once.
        spy(
            SentenceTransformer,
            "start_multi_process_pool",
            lambda _: {"has_pool": True},
            goes_on=False,
        )
    elif engine is CTRANSFORMERS:
        from langchain_localllm._backends.ctransformers import native

        spy(native, "LLM", lambda *_, lib, config: {"lib": lib})
    else:
        from langchain_localllm._backends.vllm import loading

        spy(loading, "load", lambda _package, _name, fields, *_: fields, goes_on=False)
    return seen


def usual_options(cls):
    if cls == "LlamaCppEmbeddings":
        return {"model": gguf(EMBEDDER, "f32")}
    if cls == "HuggingFaceEmbeddings":
        return {"model": checkpoint(EMBEDDER)}
    return RUNS_ON[cls].load_options()


def use(model, run):
    if not hasattr(model, "invoke"):
        run.result = model.embed_query(PROMPT)
        return
    run.facts, run.tokens = model._lease().facts, model.get_num_tokens(PROMPT)
    traces, heard = RunCollectorCallbackHandler(), Tokens()
    short = {} if model.max_tokens == 3 else {"max_tokens": 2}
    try:
        prompts = [model._convert_input(PROMPT)]
        [run.generations] = model.generate_prompt(
            prompts, callbacks=[traces, heard], **short
        ).generations
    except ModelInvalidRequestError as error:
        run.result = error
        return
    first = run.generations[0]
    run.text, run.result = first.text, getattr(first, "message", first.text)
    run.trace, run.heard = traces.traced_runs[0], heard.by_run
    if hasattr(model, "disable_streaming") and not model.n:
        run.chunks = len(list(model.stream(PROMPT, **short)))


@pytest.fixture
def run_with(monkeypatch, requests, steps, capsys):
    def run_with(cls, arguments):
        engine, usual = RUNS_ON[cls], usual_options(cls)
        if "Embeddings" not in cls:
            engine.hold()
        if arguments.keys() & _REPLACING_MODEL:
            del usual["model"]
        requests.clear(), steps.clear(), capsys.readouterr()
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", UserWarning)
            run = SimpleNamespace(prompt=PROMPT, engine=watch_loading(engine, patch))
            try:
                with getattr(local, cls)(**{**usual, **arguments}) as run.model:
                    use(run.model, run)
            except NotStarted:
                pass
        run.request, run.stderr = requests[-1] if requests else None, capsys.readouterr().err
        run.warnings = [warning for warning in warned if "longer than" in str(warning.message)]
        run.widest_feed = max((len(feed.tokens) for step in steps for feed in step), default=0)
        return run

    return run_with


@pytest.mark.parametrize(("cls", "name"), [pair for pair in FIELDS if RUNS_ON[pair[0]] in ENGINES])
def test_field(cls, name, run_with, tmp_path):
    case = CASES[cls][name]
    value = case.value.make(tmp_path) if isinstance(case.value, Made) else case.value
    if isinstance(case, Refusal):
        with pytest.raises(ValidationError, match=rf"`{name}` cannot be used here\. \w+"):
            run_with(cls, {name: value})
        return
    if cls not in _WITHOUT:
        _WITHOUT[cls] = run_with(cls, {})
    # A model that is shared is not loaded again, and so would show nothing of its loading.
    anew = {"n_gpu_layers": 1} if name == "verbose" and RUNS_ON[cls] is LLAMA_CPP else {}
    arguments = {} if value is None else {name: value}
    assert case.shows(run_with(cls, {**arguments, **case.beside, **anew}))
    assert bool(case.shows(_WITHOUT[cls])) == case.also_without


def test_nine_in_ten_have_their_effect():
    working = [isinstance(CASES[cls][name], Effect) for cls, name in FIELDS]
    print(f"{sum(working)} of {len(working)} fields have their effect")
    assert sum(working) >= 0.9 * len(working)
