"""Runs a tiny model of each of llama.cpp's architectures, each in a child process."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import llama_cpp
from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm import LlamaCpp
from tests.support.engines import assert_same_but_for_a_tie, info
from tests.support.models import llama_cpp_source, made_once

OPTIONS = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2, "n_ctx": 4096}
_STUBS = "void common_init() {} bool tty_can_use_colors() { return 0; } void tty_enable_ansi() {}"
OUTCOMES = {0: "right", 1: "wrong", 2: "refused"}


def tiny_models():
    """From the generator among llama.cpp's own tests, linked to the installed library."""
    source, library = llama_cpp_source(), Path(llama_cpp.llama_cpp._base_path)

    def make(folder):
        program, stub = folder.with_name("generate"), folder.with_name("stub.cpp")
        stub.write_text(_STUBS)
        files = [source / "tests/test-llama-archs.cpp", source / "common/log.cpp", stub]
        includes = [f"-I{source / n}" for n in ("common", "include", "ggml/include", "vendor")]
        libraries = [f"-L{library}", f"-Wl,-rpath,{library}", "-lllama", "-lggml", "-lggml-base"]
        # Saving needs none of llama.cpp's common library but its log.
        lenient = ["-no-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
        subprocess.run(["c++", *files, *includes, *libraries, *lenient, "-o", program], check=True)
        folder.mkdir()
        subprocess.run([program, "--seed", "1", "--out", folder], check=True, capture_output=True)

    return sorted(made_once(f"{source.name}-architectures", make).glob("*.gguf"))


def exercise(path):
    """Snapshots, forks, drafts, a batch of long prompts, and a second turn."""
    shared = "".join(f"{number * number:05}" for number in range(70))
    prompts = [shared + f"{number:05}" * 20 for number in range(10)]
    exact = {"model": path, "type_k": "f32", "type_v": "f32", "flash_attn": False, **OPTIONS}
    try:
        warm, cold = LlamaCpp(**exact), LlamaCpp(**exact, prefix_cache_bytes=0, speculate=False)
    except ModelInvalidRequestError as error:
        print(error, file=sys.stderr)
        os._exit(2)
    warm.invoke(prompts[0])
    together = warm.generate(prompts[1:]).generations
    assert_same_but_for_a_tie(info(cold, prompts[-1]), together[-1][0].generation_info, 0.05)
    longer = prompts[0] + "again" * 3
    assert_same_but_for_a_tie(info(cold, longer), info(warm, longer), 0.05)


def outcome(path):
    child = multiprocessing.get_context("fork").Process(target=exercise, args=[path])
    child.start()
    child.join(300)
    child.kill()
    return OUTCOMES.get(child.exitcode, f"ended with {child.exitcode}")


def main():
    for model in tiny_models():
        if not sys.argv[1:] or model.stem in sys.argv:
            print(model.stem, outcome(model), flush=True)


if __name__ == "__main__":
    main()
