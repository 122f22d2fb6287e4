"""GGUF repositories, from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from click.testing import CliRunner
from gguf import GGUFReader, GGUFValueType, GGUFWriter
from langchain_core.exceptions import (
    ModelConnectionError,
    ModelNotFoundError,
    ModelPermissionDeniedError,
    ModelRateLimitError,
)

from langchain_localllm import ChatLlamaCpp, LlamaCpp
from langchain_localllm._cli.commands import main
from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.sources import HubId, Source
from tests.support.pictures import about, noise, tiny_seeing, with_projector
from tests.support.tiny import tiny_gguf

COMMIT = "0" * 40
OPTIONS = {"temperature": 0, "max_tokens": 4, "n_ctx": 64}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        is_cut = self.server.cuts and "/resolve/" in self.path
        self.wfile.write(b"" if is_cut else body)

    def answer(self):
        files, commit = self.server.files, self.server.commit
        status, headers = 200, {"X-Repo-Commit": commit}
        self.server.asked.append(self.path)
        if "gated" in self.path:
            status, headers, body = 403, {"X-Error-Code": "GatedRepo"}, b""
        elif busy := self.server.busy.get("tree" if "/tree/" in self.path else "file"):
            status, headers, body = busy, {}, b""
        elif self.path.endswith("/revision/main"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/m", "sha": commit, "siblings": siblings}).encode()
        elif "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in files]
            body = json.dumps(listing).encode()
        else:
            body = files[self.path.split("/")[-1]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def split_in_parts(folder):
    reader = GGUFReader(tiny_gguf("llama"))
    writer = GGUFWriter(folder / "m-Q4_K_M.gguf", "llama", split_max_tensors=12)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            inner = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], inner)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return split_in_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture
def hub(parts, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {**parts, "mmproj-Q4_K_M.gguf": b"", "m-Q8_0.gguf": b""}
    server.cuts, server.asked, server.busy, server.commit = False, [], {}, COMMIT
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def test_split_file_is_downloaded_after_an_interruption_and_then_loads_offline(hub, parts, capfd):
    hub.cuts = True
    with pytest.raises(ModelConnectionError, match="interrupted"):
        LlamaCpp(model="owner/m-GGUF", **OPTIONS)
    hub.cuts = False
    capfd.readouterr()
    with (
        LlamaCpp(model="owner/m-GGUF", **OPTIONS) as llm,
        LlamaCpp(model=tiny_gguf("llama"), **OPTIONS) as whole,
    ):
        assert llm.invoke("Hi") == whole.invoke("Hi") and len(parts) == 2
    assert capfd.readouterr().err == "" and not any("mmproj" in path for path in hub.asked)
    hub.asked.clear()
    LlamaCpp(model="owner/m-GGUF:q4_k_m", **OPTIONS).close()
    assert hub.asked == []


def test_no_match_lists_the_choices(hub):
    with pytest.raises(ModelNotFoundError, match=r"m-Q8_0\.gguf"):
        LlamaCpp(model="owner/m-GGUF:Q2_K")


def test_gated_model_says_how_to_get_access_and_shows_no_token(hub):
    token = "hf_secret"
    with pytest.raises(ModelPermissionDeniedError, match="Ask for access") as refusal:
        LlamaCpp(model="owner/gated-GGUF", token=token)
    assert token not in "".join(traceback.format_exception(refusal.value))


def test_split_file_loads_by_its_path_where_the_parts_are_links(parts, tmp_path):
    for index, (name, content) in enumerate(sorted(parts.items())):
        (blob := tmp_path / f"blob{index}").write_bytes(content)
        (tmp_path / name).symlink_to(blob)
    with LlamaCpp(model=tmp_path / min(parts), **OPTIONS) as llm:
        assert llm.get_num_tokens(llm.invoke("Hi"))


def test_default_file_does_not_depend_on_what_is_cached(hub):
    hub.files["m-IQ1_S.gguf"] = tiny_gguf("mamba").read_bytes()
    with LlamaCpp(model=tiny_gguf("llama"), **OPTIONS) as wanted:
        text = wanted.invoke("Hi")
    for name, is_default in (("owner/m-GGUF:IQ1_S", False), ("owner/m-GGUF", True)):
        with LlamaCpp(model=name, **OPTIONS) as llm:
            assert (llm.invoke("Hi") == text) == is_default


@pytest.mark.parametrize("trouble", ["offline", "busy"])
def test_prefetched_files_load_without_the_hub(hub, monkeypatch, trouble):
    huggingface_hub.snapshot_download("owner/m-GGUF", allow_patterns="m-Q4_K_M*")
    hub.busy = {"tree": 429, "file": 429}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", trouble == "offline")
    for name in ("owner/m-GGUF", "owner/m-GGUF:Q4_K_M"):
        with LlamaCpp(model=name, **OPTIONS) as llm:
            assert llm.invoke("Hi")


@pytest.mark.parametrize("request_for", ["tree", "file"])
@pytest.mark.parametrize(
    ("status", "error"), [(429, ModelRateLimitError), (503, ModelConnectionError)]
)
def test_busy_hub_is_an_error_to_retry(hub, request_for, status, error):
    hub.busy = {request_for: status}
    with pytest.raises(error, match=str(status)):
        LlamaCpp(model="owner/m-GGUF")


def test_projector_is_fetched_with_the_first_image(hub):
    model = with_projector(tiny_seeing("gemma3"))
    hub.files = {
        "m-F16.gguf": model.read_bytes(),
        "mmproj-m.gguf": model.with_name("mmproj.gguf").read_bytes(),
    }
    ChatLlamaCpp(model="owner/m-GGUF", max_tokens=1).close()
    with ChatLlamaCpp(model="owner/m-GGUF", max_tokens=1) as chat:
        assert chat.profile["image_inputs"] and not any("mmproj" in path for path in hub.asked)
        assert chat.invoke([about("?", noise(0))]).usage_metadata["input_tokens"] > 16


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def listed():
    return [line.split("GB  ")[1] for line in run("list").stdout.splitlines()]


def test_pull_gets_a_newer_upload_and_the_projector(hub, monkeypatch):
    hub.files = {"m-Q8_0.gguf": b"GGUF old", "m-F16.gguf": b"GGUF f", "mmproj-m.gguf": b"GGUF eye"}
    old = Path(run("pull", "owner/m-GGUF:Q8_0").stdout.strip())
    assert old.with_name("mmproj-m.gguf").read_bytes() == b"GGUF eye"
    run("pull", "owner/m-GGUF:F16")
    hub.commit, hub.files["m-Q8_0.gguf"] = "1" * 40, b"GGUF mended"
    run("pull", "owner/m-GGUF:Q8_0")
    hub.busy = {"tree": 429, "file": 429}
    for variant, content in (("Q8_0", b"GGUF mended"), ("F16", b"GGUF f")):
        assert find_gguf(Source(HubId("owner/m-GGUF", variant))).read_bytes() == content
    assert run("pull", "owner/m-GGUF:Q8_0").exit_code == 1


@pytest.mark.parametrize("request_for", ["tree", "file"])
@pytest.mark.parametrize("status", [400, 403, 451])
def test_refused_pull_gets_a_message(hub, request_for, status):
    hub.busy = {request_for: status}
    result = run("pull", "owner/m-GGUF")
    assert result.exit_code == 1 and f"status {status}" in result.stderr


def test_rm_deletes_one_model_and_the_projector_goes_with_the_last(hub, tmp_path):
    def contents():
        return {file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    parts = {f"m-Q4_0-0000{n}-of-00002.gguf": b"GGUF %d" % n for n in (1, 2)}
    hub.files = {**parts, "m-Q8_0.gguf": b"GGUF 8", "mmproj-m.gguf": b"GGUF eye"}
    assert "not in the cache" in run("rm", "owner/m-GGUF").stderr
    for hub.commit in ("0" * 40, "1" * 40):
        run("pull", "owner/m-GGUF:Q4_0"), run("pull", "owner/m-GGUF:Q8_0")
    for unclear in ("owner/m-GGUF", "owner/m-GGUF:Q2_K"):
        assert "owner/m-GGUF:m-Q8_0.gguf" in run("rm", unclear).stderr and len(listed()) == 3
    assert run("rm", listed()[0]).exit_code == 0
    assert listed() == ["owner/m-GGUF:m-Q8_0.gguf", "owner/m-GGUF:mmproj-m.gguf"]
    assert b"GGUF 8" in contents() and not contents() & {*parts.values()}
    assert run("rm", "owner/m-GGUF:q8_0").exit_code == 0
    assert not listed() and not contents() & {*hub.files.values()}


def test_rm_of_a_checkpoint_leaves_its_gguf_and_never_takes_a_path(hub, tmp_path):
    hub.files = {"model.safetensors": b"w", "config.json": b"{}", "m-Q8_0.gguf": b"GGUF"}
    for name in hub.files:
        huggingface_hub.hf_hub_download("owner/mm", name)
    assert run("rm", "owner/mm").stderr == "" and listed() == ["owner/mm:m-Q8_0.gguf"]
    (own := tmp_path / "own.gguf").touch()
    assert run("rm", str(own)).exit_code == run("rm", str(tmp_path)).exit_code == 1
    assert own.exists()
