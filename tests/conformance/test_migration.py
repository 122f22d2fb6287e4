"""Each field of the classes that people move from has its effect here, or is refused by name."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from langchain_core.callbacks import StdOutCallbackHandler
from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from pydantic import ValidationError

import langchain_localllm as local
from langchain_localllm._langchain.chat import LocalChatModel
from tests.support.engines import APHRODITE, CTRANSFORMERS, ENGINES, LLAMA_CPP, TRANSFORMERS, VLLM
from tests.support.models import EMBEDDER, checkpoint, gguf
from tests.support.old_arguments import CASES, Effect, Harmless, Made, Refusal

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
        from langchain_localllm._engines.llama_cpp import context, native

        spy(native.Weights, "__init__", lambda _self, _path, fields, *_: fields)
        spy(context.Context, "__init__", lambda _self, _weights, fields: fields)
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
        from langchain_localllm._engines.ctransformers import native

        spy(native, "LLM", lambda *_, lib, config: {"lib": lib})
    else:
        from langchain_localllm._engines.vllm import loading

        spy(
            loading,
            "load",
            lambda _package, name, fields, *_: {**fields, "is_distilgpt2": "distilgpt2" in name},
            goes_on=False,
        )
    return seen


def usual_options(cls):
    if cls == "LlamaCppEmbeddings":
        return {"model": gguf(EMBEDDER, "f32")}
    if cls == "HuggingFaceEmbeddings":
        return {"model": checkpoint(EMBEDDER)}
    return RUNS_ON[cls].load_options()


def outcome(run):
    return vars(run).get("text", run.result)


def use(model, run):
    if not hasattr(model, "invoke"):
        run.result = model.embed_query(PROMPT)
        return
    run.info, run.tokens = model._session.lease().info, model.get_num_tokens(PROMPT)
    traces = RunCollectorCallbackHandler()
    short = {} if model.max_tokens == 3 else {"max_tokens": 2}
    if model.temperature is None:  # So that two runs can be compared.
        short["temperature"] = 0
    try:
        prompts = [model._convert_input(PROMPT)]
        [run.generations] = model.generate_prompt(prompts, callbacks=[traces], **short).generations
    except ModelInvalidRequestError as error:
        run.result = error
        return
    first = run.generations[0]
    run.text, run.result = first.text, getattr(first, "message", first.text)
    run.trace, run.was_streamed = traces.traced_runs[0], bool(run.streams)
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
            run = SimpleNamespace(prompt=PROMPT, result=None, engine=watch_loading(engine, patch))
            run.told_stdout, run.streams, stream = [], [], LocalChatModel._stream
            patch.setattr(
                StdOutCallbackHandler, "on_llm_end", lambda *_, **__: run.told_stdout.append(1)
            )
            patch.setattr(
                LocalChatModel, "_stream", lambda *a, **k: run.streams.append(1) or stream(*a, **k)
            )
            try:
                with getattr(local, cls)(**{**usual, **arguments}) as run.model:
                    use(run.model, run)
            except NotStarted:
                pass
            except ModelInvalidRequestError as error:
                run.result = error
        run.differs = cls in _WITHOUT and outcome(run) != outcome(_WITHOUT[cls])
        run.request, run.stderr = requests[-1] if requests else None, capsys.readouterr().err
        run.warnings = [warning for warning in warned if "longer than" in str(warning.message)]
        run.widest_feed = max((len(entry.tokens) for step in steps for entry in step), default=0)
        return run

    return run_with


def made(value, folder):
    return value.make(folder) if isinstance(value, Made) else value


@pytest.mark.parametrize(("cls", "name"), [pair for pair in FIELDS if RUNS_ON[pair[0]] in ENGINES])
def test_field(cls, name, run_with, tmp_path):
    case = CASES[cls][name]
    value = made(case.value, tmp_path)
    if isinstance(case, Refusal):
        with pytest.raises(ValidationError, match=rf"`{name}` cannot be used here\. \w+"):
            run_with(cls, {name: value})
        return
    if cls not in _WITHOUT:
        _WITHOUT[cls] = run_with(cls, {})
    if isinstance(case, Harmless):
        first, second = _WITHOUT[cls], run_with(cls, {name: value})
        assert outcome(first) == outcome(second) is not None
        return
    beside = {option: made(given, tmp_path) for option, given in case.beside.items()}
    # A model that is shared is not loaded again, and so would show nothing of its loading.
    anew = {"n_gpu_layers": 1} if name == "verbose" and RUNS_ON[cls] is LLAMA_CPP else {}
    assert case.shows(run_with(cls, {name: value, **beside, **anew}))
    assert not case.shows(run_with(cls, beside) if beside else _WITHOUT[cls])


def test_nine_in_ten_have_their_effect():
    working = [isinstance(CASES[cls][name], Effect) for cls, name in FIELDS]
    print(f"{sum(working)} of {len(working)} fields have their effect")
    assert sum(working) >= 0.9 * len(working)
