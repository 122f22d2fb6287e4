"""llama.cpp's caches: sliding windows, rollback, memory, and the interface that they need."""

import ctypes
import re
from pathlib import Path

import llama_cpp
import pytest

from langchain_localllm import ChatLlamaCpp, LlamaCpp
from langchain_localllm._engines.llama_cpp import interface, native
from tests.integration.test_architectures import load_options
from tests.integration.test_speedups import SENTENCE, tokens_run
from tests.support.engines import LLAMA_CPP, assert_same_but_for_a_tie, info
from tests.support.models import NATIVE_TOOLS, gguf
from tests.support.processes import assert_runs
from tests.support.resident import runner_of
from tests.support.tiny import tiny_gguf

SHORT = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def test_conversations_on_a_sliding_window_stay_warm_and_batched(steps):
    def talk(name, **options):
        talks = [[("system", SENTENCE * 177)] for _ in range(4)]
        with ChatLlamaCpp(model=tiny_gguf(name), **SHORT, **options) as chat:
            steps.clear()
            for turn in range(3):
                for number, messages in enumerate(talks):
                    messages.append(("user", f"{number}: " + f"question {turn} " * 60))
                    messages.append(reply := chat.invoke(messages))
            assert reply.usage_metadata["input_tokens"] > 3000
            chat.batch([[*messages, "And?"] for messages in talks], max_tokens=12)
        return tokens_run(steps), max(sum(bool(e.rows) for e in step) for step in steps)

    (windowed, width), (plain, _) = talk("gemma3_text"), talk("llama", n_ctx=16384)
    assert windowed <= 1.1 * plain and width == 4


def test_sliding_window_takes_less_than_a_full_cache(caplog):
    def planned(**model_kwargs):
        LlamaCpp(model=tiny_gguf("gemma3_text"), model_kwargs=model_kwargs).close()
        sizes = [float(size) for size in re.findall(r"kv_cache: size = +([\d.]+)", caplog.text)]
        return sum(sizes[-2:])  # The earlier ones are the planner's trials.

    caplog.set_level("DEBUG", "langchain_localllm")
    assert planned() < 0.35 * planned(swa_full=True)


def test_drafts_on_a_hybrid_save_passes_and_leave_its_state_right(steps):
    options = {**load_options(LLAMA_CPP, "lfm2"), **SHORT, "max_tokens": 40, "logprobs": 2}
    with LlamaCpp(**options) as llm, LlamaCpp(**options, prefix_cache_bytes=0) as cold:
        # Random weights copy nothing by themselves, so they choose between two words.
        own = {"logit_bias": dict.fromkeys(llm.tokenize(" cat dog"), 50)}
        prompt = " cat dog dog" * 8
        plain = info(cold, prompt, speculate=False, **own)
        passes = len(steps)
        assert_same_but_for_a_tie(plain, info(llm, prompt, **own), 0.01)
        assert len(steps) < 2 * passes
        for length in range(8, 40):  # Some of these end on a rejected draft, and are then forked.
            text = prompt + llm.invoke(prompt, max_tokens=length, **own) + " and"
            expected = info(cold, text, max_tokens=1)
            for generation in llm.generate([text], n=2, max_tokens=1).generations[0]:
                assert_same_but_for_a_tie(expected, generation.generation_info, 0.01)


@pytest.mark.parametrize("name", ["llama", "exaone4", "lfm2", "mamba"])
def test_cache_keeps_what_it_holds_as_it_fills(name):
    options = {**load_options(LLAMA_CPP, name), **SHORT, "logprobs": 2, "n_ctx": 8192}
    prompts = [f"{number} " + SENTENCE * 12 for number in range(12)]
    with LlamaCpp(**options) as llm, LlamaCpp(**options, prefix_cache_bytes=0) as cold:
        llm.invoke(prompts[0])
        together = llm.generate(prompts[1:]).generations
        for prompt, [generation] in zip(prompts[1:], together, strict=True):
            assert_same_but_for_a_tie(info(cold, prompt), generation.generation_info, 0.01)
        again = info(llm, prompts[0])
        assert again["usage_metadata"]["input_token_details"]["cache_read"] > 150
        assert_same_but_for_a_tie(info(cold, prompts[0]), again, 0.01)


@pytest.mark.parametrize("name", ["llama", "exaone4"])
def test_plan_is_what_the_context_allocates(name):
    path = tiny_gguf(name)
    with LlamaCpp(model=path, n_ctx=4100, prefix_cache_bytes=1 << 20, **SHORT) as llm:
        log = " ".join(runner_of(llm)._context.log)
        planned = llm._session.lease().info.memory.host_bytes
    sizes = re.findall(r"(?:KV|RS|compute) buffer size = +([\d.]+)", log)
    buffers = planned - sum(native.read_metadata(path)["tensors"].values())
    assert sum(map(float, sizes)) * 2**20 == pytest.approx(buffers, rel=0.01)


def memory_after_a_call(options, more=""):
    script = f"""
        import psutil, langchain_localllm as local
        chat = local.ChatLlamaCpp(model={str(gguf(NATIVE_TOOLS))!r}, temperature=0, {options})
        chat.invoke("Hi", max_tokens=2)
        print(psutil.Process().memory_info().rss)
    """
    return int(assert_runs(script, more, timeout=3000).stdout)


def test_memory_follows_use():
    assert memory_after_a_call("") <= 1.15 * memory_after_a_call("n_ctx=4096")


@pytest.mark.parametrize("end", ["chat.close()", "del chat; POOL.wait_for_closing_models()"])
def test_what_a_model_frees_goes_back_to_the_system(end):
    assert_runs(
        f"""
        import psutil, langchain_localllm as local
        from langchain_localllm._common.heap import return_freed_heap
        from langchain_localllm._runtime.pool import POOL
        process = psutil.Process()
        for _ in range(3):
            chat = local.ChatLlamaCpp(model={LLAMA_CPP.model()!r})
            chat.invoke("Hi", max_tokens=2)
            {end}
        closed = process.memory_info().rss
        return_freed_heap()
        withheld = closed - process.memory_info().rss
        assert withheld < 10e6, withheld
        """
    )


@pytest.mark.slow
def test_long_prompt_fits_the_default_cache():
    memory_after_a_call(
        "",
        f"""
        text = "The password is walrus. " + {SENTENCE!r} * 720 + "What is the password?"
        reply = chat.invoke(text, max_tokens=12)
        assert reply.usage_metadata["input_tokens"] > 12000 and "walrus" in reply.text, reply
        """,
    )


def test_interface_lists_every_function_that_we_call():
    source = "".join(file.read_text() for file in Path(interface.__file__).parent.glob("*.py"))
    types = {"context_params", "model_params", "log_callback", "progress_callback", "pos", "token"}
    types |= {"adapter_lora_p_ctypes", "token_data_array", "token_data_p", "embd"}
    listed = f"{interface.FUNCTIONS} {interface.HEAD_FUNCTIONS}".split()
    assert set(re.findall(r"\blib\.llama_(\w+)", source)) - types == set(listed)


def test_release_that_lacks_a_function_is_named(monkeypatch):
    monkeypatch.delattr(llama_cpp, "llama_process")
    with pytest.raises(ImportError, match=r"lacks llama_process\. .*upgrade"):
        interface.check_interface()


@pytest.fixture
def other_library(monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(interface.ggml.FOLDER))


def test_library_of_the_same_series_is_taken_and_another_is_named(other_library, monkeypatch):
    interface.check_interface()
    own = interface._library_version()
    monkeypatch.setattr(interface, "_library_version", lambda: "99.1.0")
    with pytest.raises(ImportError, match=rf"llama.cpp 99.1.0 .* written for llama.cpp {own}"):
        interface.check_interface()


@pytest.mark.parametrize(("kind", "field"), [("model", "kv_overrides"), ("context", "type_v")])
def test_library_whose_struct_has_moved_is_named(other_library, monkeypatch, kind, field):
    fields = [*getattr(llama_cpp, name := f"llama_{kind}_params")._fields_]
    fields.insert([name for name, _ in fields].index(field) + 1, ("added", ctypes.c_void_p))
    monkeypatch.setattr(llama_cpp, name, type(name, (ctypes.Structure,), {"_fields_": fields}))
    monkeypatch.setattr(interface, "_bundled_version", interface._library_version)
    with pytest.raises(ImportError, match=f"lays out {name} differently"):
        interface.check_interface()


@pytest.mark.slow
def test_no_architecture_aborts_or_gives_other_logits():
    sweep = assert_runs("import tests.support.llama_cpp_sweep as s; s.main()", timeout=3600)
    outcomes = dict(line.split(" ", 1) for line in sweep.stdout.splitlines())
    assert outcomes["deepseek4-moe"] == "right" and set(outcomes.values()) == {"right", "refused"}


def test_long_rope_keeps_one_context_whose_size_chooses_its_factors():
    with LlamaCpp(model=tiny_gguf("phi3"), **SHORT, logprobs=2) as llm:
        before = info(llm, "Hi")
        llm.invoke(SENTENCE * 260)
        assert_same_but_for_a_tie(before, info(llm, "Hi"), 0.01)
