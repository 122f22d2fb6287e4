"""The command line and the server as real processes, with spaces and accents in every path."""

import os
import re
import shutil
import subprocess
import sys

import openai
import pytest

from tests.support.models import SMALL, checkpoint, gguf

# Wheels that were installed from Linux come without localllm.exe.
LOCALLLM = [sys.executable, "-c", "from langchain_localllm._cli.commands import main; main()"]
GREEDY = ["temperature=0", "max_tokens=16"]


@pytest.fixture(scope="module", params=["llamacpp", "transformers"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "modèle à 模型"
    if request.param == "llamacpp":
        return shutil.copy(gguf(SMALL), path.with_suffix(".gguf"))
    return shutil.copytree(checkpoint(SMALL), path)


def localllm(*arguments, text=""):
    """Run the command with redirected streams, which on Windows have a legacy encoding."""
    done = subprocess.run([*LOCALLLM, *arguments], input=text.encode(), capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode(errors="replace")


def test_info(model):
    shown = localllm("info", model, "n_ctx=512")
    assert "512 tokens" in shown
    assert ("ChatLlamaCpp" if model.suffix else "ChatHuggingFace") in shown


def test_list():
    assert SMALL in localllm("list")


def test_chat_prints_any_script_and_keeps_its_cache_on_disk(model, tmp_path):
    folder, system = tmp_path / "cache à moi", "Answer with care. " * 30
    options = [*GREEDY, f"prefix_cache_dir={folder}", 'choices=["Oui, 是"]', "--system", system]
    assert "Oui, " in localllm("chat", model, *options, text="Hello" + os.linesep)
    assert any(file.is_file() and file.stat().st_size > 10**6 for file in folder.rglob("*"))


def test_check(model):
    shown = localllm("check", model)
    assert shown.count(" ok: ") == 9 and str(model.parent.name) not in shown


def test_serve(model):
    command = [*LOCALLLM, "serve", model, *GREEDY, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        try:
            found = (re.search(rb"http://127.0.0.1:\d+", line) for line in child.stderr)
            url = next(filter(None, found))[0].decode()
            with openai.DefaultHttpxClient(trust_env=False) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http)
                question = {"role": "user", "content": "What is the capital of France?"}
                request = {"model": "any", "messages": [question]}
                whole = client.chat.completions.create(**request).choices[0].message.content
                chunks = client.chat.completions.create(**request, stream=True)
                streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert "Paris" in whole and streamed == whole
        finally:
            child.terminate()
