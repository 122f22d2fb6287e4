"""Runs Ollama on one GGUF file, with a home of its own and its cloud features off."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from benchmarks import loopback
from langchain_localllm import ChatLlamaCpp

MODEL = "local"
MISSING = "Ollama is left out: put `ollama` on PATH, or set OLLAMA_BINARY to the program."

# Ollama does not read a GGUF's Jinja template. These write the same prompts for our workloads,
# except that Ollama writes a tool's JSON without spaces. The model's own template supplies the
# wording that the names in capitals stand for.
_SMOLLM2 = """\
{{- range $index, $message := .Messages }}
{{- if and (eq $index 0) (ne .Role "system") }}DEFAULT_SYSTEM_TURN{{ end }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
# Ollama learns how a call opens from the text that follows `.ToolCalls`.
_GRANITE = """\
<|start_of_role|>system<|end_of_role|>{{ .System }}
{{- if .Tools }}BEFORE_TOOLS
{{- range .Tools }}
{{ json . }}
{{- end }}AFTER_TOOLS
{{- end }}<|end_of_text|>
{{ range .Messages }}
{{- if ne .Role "system" }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}
{{- if .ToolCalls }}
{{- range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>
{{- end }}
{{- end }}<|end_of_text|>
{{ end }}
{{- end }}<|start_of_role|>assistant<|end_of_role|>"""
_SAMPLE_TOOL = {"name": "sample", "parameters": {}}
_TEMPLATES = {"SmolLM2-": _SMOLLM2, "granite-4.0-": _GRANITE}


def binary():
    """Return the program's path, or None."""
    return shutil.which(os.environ.get("OLLAMA_BINARY", "ollama"))


@cache
def template_for(model):
    """Return our Go template for this file, or None, which leaves Ollama to guess one."""
    name = Path(model).name
    text = next((text for start, text in _TEMPLATES.items() if name.startswith(start)), None)
    if text is None:
        return None
    with ChatLlamaCpp(model=model, vocab_only=True) as chat:
        render = chat.chat_format.render
        if text is _SMOLLM2:
            return text.replace("DEFAULT_SYSTEM_TURN", render(["?"]).split("<|im_start|>user")[0])
        prompt = render([("system", "@"), "?"], tools=[_SAMPLE_TOOL])
    pattern = r'@(.*?)\n\{"type": "function"[^\n]*(.*?)<\|end_of_text\|>'
    before, after = re.search(pattern, prompt, re.DOTALL).groups()
    return text.replace("BEFORE_TOOLS", before).replace("AFTER_TOOLS", after)


def takes_tools(model):
    return ".Tools" in (template_for(model) or "")


@cache
def version():
    """Return Ollama's version and build. Builds of one version differ in speed."""
    with _serving({}) as (url, _):
        number = httpx.get(f"{url}/api/version", trust_env=False).json()["version"]
    program = Path(binary()).resolve()
    for record in program.parents[1].glob("conda-meta/ollama-[0-9]*.json"):
        return f"Ollama {number} (conda build {json.loads(record.read_bytes())['build']})"
    with program.open("rb") as file:
        return f"Ollama {number} (SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest():.12})"


@contextmanager
def running(model, variables):
    """Yield the address of a server that has imported the file as `MODEL`."""
    lines = [f'FROM "{Path(model).resolve()}"']
    if template := template_for(model):
        lines.append(f'TEMPLATE """{template}"""')
    with _serving(variables) as (url, environment):
        modelfile = Path(environment["HOME"], "Modelfile")
        modelfile.write_text("\n".join(lines), "utf-8")
        command = [binary(), "create", MODEL, "--file", modelfile]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"Ollama could not import {model}: {result.stderr[-500:]}")
        yield url


@contextmanager
def _serving(variables):
    """Yield the server's address and environment. The user's own Ollama is never touched."""
    address = f"{loopback.HOST}:{loopback.free_port()}"
    with tempfile.TemporaryDirectory() as home:
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("OLLAMA_")},
            "HOME": home,
            "USERPROFILE": home,
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_FLASH_ATTENTION": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            **variables,
        }
        with loopback.serving([binary(), "serve"], f"http://{address}/api/version", environment):
            yield f"http://{address}", environment
