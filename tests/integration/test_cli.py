"""The `localllm` command on real models."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from langchain_localllm._cli.commands import main
from langchain_localllm._hub.cache import _files_to_load
from tests.support.models import EMBEDDER, RERANKER, SMALL, checkpoint, gguf
from tests.support.rerankers import one_type_gguf
from tests.support.scripted import scripted_chat
from tests.support.templates import THINKER

LOCALLLM = Path(sys.executable).with_name("localllm")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize("command", main.commands)
def test_help(command):
    assert command in run("--help").output and "Usage:" in run(command, "--help").output


def test_info():
    assert "Q4_K_M" in run("info").output
    shown = run("info", gguf(SMALL), "n_ctx=512").output
    assert all(fact in shown for fact in ("512 tokens", "GB of host memory", "<tool_call>"))


@pytest.mark.parametrize("is_gguf", [False, True], ids=["folder", "gguf"])
def test_info_on_an_embedder_and_a_reranker(is_gguf):
    embedder = gguf(EMBEDDER, "f32") if is_gguf else checkpoint(EMBEDDER)
    reranker = one_type_gguf() if is_gguf else checkpoint(RERANKER)
    assert "embeddings, of 384 dimensions" in run("info", embedder).stdout
    assert re.search(r"Kind +reranker\nContext +512 tokens", run("info", reranker).stdout)


def test_mistakes_get_a_message():
    assert "Ollama" in run("pull", "qwen3:8b").output
    assert "name=value" in run("chat", "a/b", "hot").output


def test_pull_then_list():
    folder = Path(run("pull", RERANKER).stdout.strip())
    assert (folder / "model.safetensors").exists() and not (folder / "pytorch_model.bin").exists()
    listed = subprocess.check_output([LOCALLLM, "list"], text=True)
    assert re.search(rf"0\.\d\d GB  {RERANKER}\n", listed)


def test_pull_takes_one_form_of_the_weights():
    names = ["config.json", "pytorch_model.bin", "onnx/config.json", "training_args.bin"]
    assert _files_to_load(names, "a/b") == ["pytorch_model.bin", "config.json"]


def test_ctrl_c_ends_the_reply_and_the_conversation_goes_on():
    options = ["n_ctx=8000", "ignore_eos=true", "temperature=0"]
    command = [LOCALLLM, "chat", gguf(SMALL), *options]
    # A shell's background job ignores Ctrl-C, and so would its children.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    keyboard, terminal = os.openpty()
    with subprocess.Popen(command, preexec_fn=as_in_a_terminal, stdin=terminal, **PIPES) as child:
        try:
            for _ in range(2):
                os.write(keyboard, b"Name a river.\n")
                seen = b""
                while len(seen.partition(b">>> ")[2]) < 10:
                    seen += (letter := child.stdout.read(1))
                    assert letter
                child.send_signal(signal.SIGINT)
            os.write(keyboard, b"/bye\n")
            assert b"Traceback" not in child.communicate(timeout=60)[1]
        finally:
            child.kill(), os.close(keyboard), os.close(terminal)
    assert child.returncode == 0


@pytest.fixture
def script(monkeypatch):
    """What `localllm chat` runs: a model that reasons, and then answers with an emoji."""
    chat = scripted_chat(THINKER, "<ponder>Hm.</ponder>Fine 😀")
    monkeypatch.setattr("langchain_localllm._langchain.loader.load_chat_model", lambda _: chat)
    return chat.script


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_is_one_message_and_only_the_reply_goes_to_stdout(script, encoding):
    result = run("chat", "m", input="Héllo\r\n\r\n/bye\r\n".encode(encoding))
    assert (result.stdout, result.stderr, result.exit_code) == ("Fine 😀\n", "Hm.", 0)
    assert len(script.prompts) == 1 and "Héllo\n\n/bye" in script.last_prompt
    assert "\ufeff" not in script.last_prompt


def test_reply_that_stdout_cannot_encode_is_escaped(script):
    result = CliRunner("cp1252").invoke(main, ["chat", "m"], "Hi", catch_exceptions=False)
    assert result.stdout == "Fine \\U0001f600\n"


@pytest.mark.parametrize(("text", "cause"), [(" \n", "empty"), ("x" * 40_000, "context holds")])
def test_piped_text_that_cannot_be_answered_fails(script, text, cause):
    result = run("chat", "m", input=text)
    assert result.exit_code and not result.stdout and cause in result.stderr


def test_commands_of_a_conversation_never_reach_the_model(script, monkeypatch):
    monkeypatch.setattr("langchain_localllm._cli.conversation.piped_message", lambda: None)
    run("chat", "m", input="One\n/help\n/clear\nTwo\n/bye\nThree\n")
    assert len(script.prompts) == 2 and "Two" in script.last_prompt
    assert "One" not in script.last_prompt
