"""Loading on MLX: checkpoints, memory, threads, and langchain-community's arguments."""

import copy
import json
import shutil
from weakref import WeakValueDictionary

import pytest
from langchain_core.exceptions import (
    ContextOverflowError,
    ModelInvalidRequestError,
    ModelNotFoundError,
)
from pydantic import ValidationError

from langchain_localllm import ChatMLX, MLXPipeline, load_chat_model
from langchain_localllm._engines.mlx import checkpoints, library, loading
from langchain_localllm._engines.mlx.library import mlx_lm, mx
from langchain_localllm._runtime.loaded import NoRoomError
from tests.integration.test_downloads import hub  # noqa: F401
from tests.mlx.test_generation import OPTIONS, SENTENCE, tiny
from tests.support.engines import TRANSFORMERS, assert_same_but_for_a_tie, info
from tests.support.loras import write_mlx
from tests.support.mlx import mlx_checkpoint
from tests.support.models import SMALL
from tests.support.processes import assert_runs
from tests.support.tiny import tiny_checkpoint

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}


@pytest.fixture
def changed(tmp_path):
    """Make a copy of the small Llama with other fields in its config."""

    def changed(**fields):
        folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(config | fields))
        return folder

    return changed


@pytest.fixture
def parts():
    """The files of the stand-in for the hub. Its index is stale, as some repositories' are."""
    files = {path.name: path.read_bytes() for path in tiny_checkpoint("llama").iterdir()}
    index = json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}).encode()
    return files | {"model.safetensors.index.json": index, "code.py": b""}


def facts(model):
    return model._session.lease().info


@pytest.mark.parametrize(
    "rope", [{"rope_type": "default"}, {**_LLAMA3, "original_max_position_embeddings": 16}]
)
def test_rope_as_transformers_5_saves_it_is_applied(changed, rope):
    options = {"model": changed(rope_parameters={"rope_theta": 500000.0, **rope}), **OPTIONS}
    with tiny(**options) as llm, TRANSFORMERS.llm_class(**options) as reference:
        assert_same_but_for_a_tie(info(reference, SENTENCE), info(llm, SENTENCE))


def test_model_that_cannot_be_stacked_still_answers_a_batch(changed):
    # Dynamic RoPE takes one position for all rows.
    folder = changed(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    prompts = [SENTENCE, "Once upon a time"]
    with tiny(model=folder) as llm, TRANSFORMERS.llm_class(model=folder, **OPTIONS) as reference:
        assert not llm._session.lease().worker.call(lambda s: s.idle_runner()._weights.can_stack)
        for prompt, [found] in zip(prompts, llm.generate(prompts).generations, strict=True):
            assert_same_but_for_a_tie(info(reference, prompt), found.generation_info)


def test_context_ends_at_a_sliding_window_that_mlx_lm_would_ignore(changed):
    folder = changed(model_type="mistral", sliding_window=16)
    with tiny(model=folder) as llm, tiny(model=folder, n_ctx=64) as longer:
        with pytest.raises(ContextOverflowError, match="sliding window"):
            llm.invoke(SENTENCE * 2)
        assert longer.invoke(SENTENCE * 2)
    with tiny("gemma3") as honoured:
        assert facts(honoured).context_length == 2048


def test_generation_config_gives_defaults_and_end_tokens_even_with_a_bom(changed):
    config = {"top_k": 7, "eos_token_id": [2, 9], "suppress_tokens": [5]}
    ((folder := changed()) / "generation_config.json").write_text(json.dumps(config), "utf-8-sig")
    with pytest.warns(UserWarning, match="suppress_tokens"), tiny(model=folder) as llm:
        assert facts(llm).sampling_defaults == {"top_k": 7}
        assert facts(llm).vocabulary.end_ids == {2, 9}


@pytest.mark.parametrize(
    ("fields", "options", "error"),
    [
        ({"model_type": "t5"}, {}, 't5 not supported.*backend="transformers"'),
        ({"num_hidden_layers": 3}, {}, "Missing 9 parameters"),
        ({"model_file": "code.py"}, {}, "trust_remote_code=True"),
        ({}, {"model_kwargs": {"rope_thta": 5}}, "Did you mean 'rope_theta'"),
        ({}, {"n_ctx": 4096}, "more than the 2048 positions"),
    ],
)
def test_model_that_cannot_be_loaded_says_why(changed, fields, options, error):
    with pytest.raises((ValidationError, ModelInvalidRequestError), match=error):
        tiny(model=changed(**fields), **options)


def test_damaged_or_missing_weights(changed):
    weights = (folder := changed()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1_000_000])
    with pytest.raises(ModelInvalidRequestError, match="download them again"):
        tiny(model=folder)
    weights.unlink()
    with pytest.raises(ModelNotFoundError, match=r"has no model\*.safetensors"):
        tiny(model=folder)


def test_model_or_context_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(loading, "free_memory", lambda: 512 * 150)
    with pytest.raises(NoRoomError, match="cache for 100 tokens"):
        tiny(n_ctx=101)
    monkeypatch.setattr(checkpoints, "free_memory", lambda: 1000)
    with pytest.raises(NoRoomError, match="fewer bits"):
        tiny(dtype="float16")


def test_on_a_stated_mac_memory_is_wired_while_any_model_is_open(monkeypatch):
    limits = [0]
    monkeypatch.setattr(library.POOL, "resources", WeakValueDictionary())  # No model is open.
    for module in (library, loading, checkpoints):
        monkeypatch.setattr(module, "on_gpu", lambda: True)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 12 << 30})
    monkeypatch.setattr(mx, "set_wired_limit", lambda new: limits.append(new) or limits[-2])
    with tiny(dtype=None) as llm:
        tiny("lfm2").close()
        plan = facts(llm).memory
        assert limits == [0, 12 << 30] and plan.host_bytes == 0
        assert 12e6 < plan.gpu_bytes < 13e6  # 6.4 million parameters, left in bfloat16.
    assert limits == [0, 12 << 30, 0]


def test_other_context_options_share_the_weights_even_after_the_first_has_closed():
    first = tiny("gemma3")
    expected, before = first.invoke(SENTENCE), mx.get_active_memory()
    with tiny("gemma3", n_ctx=99) as second:
        assert mx.get_active_memory() - before < 1e6
        first.close()
        assert second.invoke(SENTENCE) == expected


def test_hub_model_downloads_once_and_without_its_code(hub):  # noqa: F811
    with load_chat_model("mlx-community/tiny", **OPTIONS) as chat:
        assert type(chat) is ChatMLX and chat.invoke("Hi")
    assert not [path for path in hub.asked if path.endswith((".py", ".gguf"))]
    hub.asked.clear()
    with load_chat_model("mlx-community/tiny", **OPTIONS):
        assert not hub.asked


def test_runs_without_torch_and_leaves_the_process_as_it_was():
    result = assert_runs(
        f"MODEL = {str(tiny_checkpoint('llama'))!r}",
        """
        import resource, sys, psutil
        sys.modules["torch"] = sys.modules["accelerate"] = None
        from langchain_localllm import load_chat_model

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 3000))
        threads = []
        for _ in range(4):
            with load_chat_model(MODEL) as chat:
                assert chat.provider == "mlx" and chat.invoke("Hi", max_tokens=2)
            threads.append(psutil.Process().num_threads())
        assert threads[-1] <= threads[1], threads
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (2048, 3000)
        """,
    )
    assert result.stderr == ""


def test_community_arguments_have_their_effect(tmp_path, requests):
    kwargs = {"temp": 0.5, "max_tokens": 2, "top_p": 0.9, "min_p": 0.1, "verbose": False}
    kwargs |= {"repetition_penalty": 1.2, "repetition_context_size": 20, "min_tokens_to_keep": 1}
    arguments = {"eos_token": "<|endoftext|>"}, str(write_mlx(tmp_path)), True, kwargs
    with MLXPipeline.from_model_id(str(mlx_checkpoint(SMALL)), *arguments) as llm:
        assert llm.model_id == llm.model and facts(llm).vocabulary.end_ids == {0, 2}
        with ChatMLX(llm=llm) as chat:
            assert chat._session.lease().worker is llm._session.lease().worker
            for model in (llm, chat):
                model.invoke("Hi")
                request, sampling = requests[-1], requests[-1].sampling
                assert (sampling.temperature, sampling.top_p, sampling.min_p) == (0.5, 0.9, 0.1)
                assert (sampling.repetition_penalty, sampling.last_n_tokens) == (1.2, 20)
                assert request.stopping.max_tokens == 2 and request.lora.path == str(tmp_path)
            llm.invoke("Hi", pipeline_kwargs={"temp": 0.25})
            list(chat.stream("Hi", model_kwargs={"temp": 0.75}))
    assert [request.sampling.temperature for request in requests[-2:]] == [0.25, 0.75]


def test_model_that_the_user_has_loaded(tmp_path):
    folder = tiny_checkpoint("gemma3_text")
    model, tokenizer = mlx_lm.load(str(folder), lazy=True)
    with MLXPipeline(model_id="mine", model=model, tokenizer=tokenizer, **OPTIONS) as llm:
        with tiny(model=folder, dtype="auto") as own:
            assert llm.invoke("Hi") == own.invoke("Hi")
        assert llm.model == "mine" and facts(llm).context_length == 32768
        for other in (ChatMLX(llm=llm), copy.deepcopy(llm)):
            with other:
                assert other._session.lease().worker is llm._session.lease().worker
    with pytest.raises(ValidationError, match="needs its `tokenizer`"):
        MLXPipeline(model=model)
