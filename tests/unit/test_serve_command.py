"""What `localllm serve` makes of its arguments and its config. No test here opens a socket."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants, errors, hf_hub_download

from langchain_localllm._cli.commands import main
from langchain_localllm._engines.sizes import weights_size
from langchain_localllm._langchain.sessions import new_sessions
from langchain_localllm._server.config import read_config
from tests.support.processes import ROOT
from tests.support.serving import add_to_cache

CONFIG = """
[models.agent]
model = "a.gguf"
n_ctx = 512
prefix_cache_dir = "prefixes"
[models.search]
model = "b.gguf"
kind = "embeddings"
query_prefix = "query: "
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Runs the command up to where it would listen. Its result has the `server`'s arguments."""
    started = []

    class Server:
        def __init__(self, service, guards, **address):
            self.catalog, self.guards, self.address = service.catalog, guards, address

        def run(self):
            started.append(self)

    monkeypatch.setattr("langchain_localllm._server.app.Server", Server)
    monkeypatch.setattr("langchain_localllm._server.served.ServedModel.load", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", {**os.environ, "MALLOC_ARENA_MAX": "8"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LOCALLLM_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    for name in ("a.gguf", "b.gguf"):
        Path(name).write_bytes(b"GGUF")

    def run(*arguments, config=None):
        if config is not None:
            Path("models.toml").write_text(config, "utf-8")
            arguments += ("--config=models.toml",)
        result = CliRunner().invoke(main, ["serve", *arguments], catch_exceptions=False)
        result.server = started.pop() if started else None
        return result

    return run


def settings(server, name, kind):
    return server.catalog.find(name, kind).new_sessions()[0].settings


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "box.example"])
def test_listening_beyond_loopback_needs_a_key_or_a_flag(serve, host):
    refused = serve("a.gguf", f"--host={host}")
    assert refused.server is None and "--no-api-key" in refused.output
    for flag in ("--api-key=sesame", "--no-api-key"):
        assert serve("a.gguf", f"--host={host}", flag).server.address["host"] == host


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "LocalHost"])
def test_loopback_needs_neither(serve, host):
    assert serve("a.gguf", f"--host={host}").server.guards.api_keys == ()


def test_keys_and_origins(serve, monkeypatch):
    flags = ["--api-key=a", "--api-key=b", "--allow-origin=https://App.example/"]
    guards = serve("a.gguf", *flags).server.guards
    assert (guards.api_keys, guards.origins) == (("a", "b"), ["https://app.example"])
    monkeypatch.setenv("LOCALLLM_API_KEY", "open sesame")
    assert serve("a.gguf").server.guards.api_keys == ("open sesame",)


def test_options_reach_the_models_of_their_kind(serve):
    options = ["n_ctx=512", "embeddings.n_ctx=8192", "reranker.timeout=2", "timeout=9"]
    server = serve("a.gguf", "--embeddings=b.gguf", "--reranker=b.gguf", *options).server
    kinds = ("chat", "embeddings", "reranker")
    assert [settings(server, "any", kind).n_ctx for kind in kinds] == [512, 8192, None]
    assert [model.limits.timeout for model in server.catalog.models] == [9, 9, 2]
    alone = serve("--embeddings=b.gguf", "embeddings.n_ctx=8192").server
    assert settings(alone, "any", "embeddings").n_ctx == 8192


def test_config_saved_on_windows_is_read_from_any_folder(serve, tmp_path, monkeypatch):
    (file := tmp_path / "own.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path.parent)
    server = serve(f"--config={file}", "n_ctx=64", "temperature=0").server
    agent, search = settings(server, "agent", "chat"), settings(server, "search", "embeddings")
    assert (agent.n_ctx, agent.temperature, search.query_prefix) == (512, 0, "query: ")
    assert Path(agent.prefix_cache_dir) == tmp_path / "prefixes" and search.normalize


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([], None, "No model is cached"),
        (["a.gguf"], CONFIG, "either --config"),
        (["--config=none.toml"], None, "none.toml cannot be read"),
        ([], "[models", "not valid TOML"),
        ([], "", "names no model"),
        ([], CONFIG.replace("[models.search", "[model.search"), "the key 'model'"),
        ([], CONFIG.replace("agent", "qwen2.5"), "a dot in quotes"),
        ([], CONFIG.replace('"embeddings"', '"embed"'), "chat, embeddings, reranker"),
        ([], CONFIG.replace("n_ctx", "n_cxt"), "Did you mean 'n_ctx'"),
        ([], CONFIG.replace("512", "1"), "agent are not valid. n_ctx"),
        ([], CONFIG + "timeout = -1", "search are not valid. timeout"),
        ([], CONFIG + 'backend = "vllm"', "no backend 'vllm'"),
        ([], CONFIG.replace("b.gguf", "c.gguf"), "search: No model at"),
        (["--embeddings=b.gguf", "n_ctx=8192"], None, "embeddings.n_ctx="),
        (["a.gguf", "--api-key="], None, "empty"),
        (["a.gguf", "--api-key=a", "--no-api-key"], None, "contradicts"),
        (["a.gguf", "--allow-origin=*"], None, "Name each site"),
        (["a.gguf", "--max-memory=12"], None, "12GB"),
    ],
)
def test_mistake_is_refused_at_the_start(serve, arguments, config, message):
    result = serve(*arguments, config=config)
    assert result.server is None and result.exit_code and message in result.output


def test_cached_models_are_offered_under_the_names_that_list_shows(serve, tmp_path):
    parts = [f"Q8_0/m-0000{n}-of-00002.gguf" for n in (1, 2)]
    for repo, names in {"a/m-GGUF": ["m.gguf", *parts], "b/c": ["model.safetensors"]}.items():
        add_to_cache(tmp_path / "cache", repo, dict.fromkeys([*names, "config.json"], "a.gguf"))
    listed = [line.split()[-1] for line in CliRunner().invoke(main, ["list"]).stdout.splitlines()]
    server = serve().server
    assert server.catalog.names == listed and len(listed) == 3
    assert all(Path(settings(server, name, "chat").model).exists() for name in listed)


def test_files_are_fetched_at_the_start_and_never_afterwards(serve, monkeypatch):
    asked = []

    def find_gguf(source):
        asked.append((source.location.repo, constants.HF_HUB_OFFLINE))
        return Path("a.gguf")

    monkeypatch.setattr("langchain_localllm._server.downloads.find_gguf", find_gguf)
    config = '[models.a]\nmodel = "a/big:Q8_0"\ndraft_model = "a/draft:Q8_0"\nmmproj = "a/eyes:F16"'
    assert serve(config=config).server
    assert asked == [("a/big", False), ("a/draft", False), ("a/eyes", False)]
    with pytest.raises(errors.LocalEntryNotFoundError) as raised:
        hf_hub_download("a/big", "config.json", endpoint="http://127.0.0.1:1")
    assert isinstance(raised.value.__cause__, errors.OfflineModeIsEnabled)


def test_text_completions_of_two_clients_share_no_history(tmp_path):
    (file := tmp_path / "model.bin").write_bytes(b"lmgg")
    _chat, text = new_sessions("chat", str(file), {"backend": "ctransformers"})
    assert text.history is None


def test_size_of_weights_counts_each_part_and_one_form(tmp_path):
    sizes = {"a-00001-of-00002.gguf": 10, "a-00002-of-00002.gguf": 20, "b.gguf": 400}
    sizes |= {"model-1.safetensors": 5, "model-2.safetensors": 6, "pytorch_model.bin": 11}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(b"GGUF".ljust(size))
    models = [("llamacpp", tmp_path / "a-00001-of-00002.gguf"), ("transformers", tmp_path)]
    sessions = [new_sessions("chat", str(path), {"backend": name})[0] for name, path in models]
    assert [weights_size(one.engine, one.settings) for one in sessions] == [30, 11]


def test_cookbooks_config_names_the_models_of_its_script():
    found = {model.name: model.kind for model in read_config(ROOT / "cookbook" / "models.toml")}
    assert found == {"agent": "chat", "search": "embeddings", "rerank": "reranker"}
