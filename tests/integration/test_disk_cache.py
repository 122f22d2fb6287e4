"""The prefix cache on disk: it saves a restart its prefill, and no fault of it reaches a caller."""

import errno
import os
import shutil
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp
from langchain_localllm._hub import content
from langchain_localllm._hub.sources import version_of
from langchain_localllm._runtime.scheduling import disk_cache
from tests.integration.test_architectures import CACHES, load_options
from tests.integration.test_speedups import SENTENCE
from tests.integration.test_vision import opened
from tests.support.engines import LLAMA_CPP, TRANSFORMERS, assert_same_but_for_a_tie
from tests.support.loras import write_lora
from tests.support.pictures import about, noise
from tests.support.processes import run_python, until
from tests.support.tiny import tiny_gguf

OPTIONS = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 2}
SYSTEM = ("system", SENTENCE * 12)
PLAIN = [(LLAMA_CPP, "llama"), (TRANSFORMERS, "llama")]
ON_BOTH = pytest.mark.parametrize("runs_on", [LLAMA_CPP, TRANSFORMERS], ids=lambda e: e.name)


def start(runs_on, folder, question="Why?", name="llama", system=SYSTEM, **options):
    """One run of a script: the tokens that it found cached, and its reply's metadata."""
    given = {**load_options(runs_on, name), **OPTIONS, "prefix_cache_dir": folder, **options}
    with runs_on.chat_class(**given) as chat:
        reply = chat.invoke([system, question * 12])
    return reply.usage_metadata["input_token_details"]["cache_read"], reply.response_metadata


@pytest.mark.parametrize(("runs_on", "name"), [*CACHES, *PLAIN])
def test_restart_reads_only_its_new_question(runs_on, name, tmp_path):
    assert start(runs_on, tmp_path, "Who? ", name)[0] == 0
    (cached, warm), (_, cold) = (start(runs_on, f, "Why? ", name) for f in (tmp_path, None))
    assert cached > 200
    assert_same_but_for_a_tie(cold, warm)


@pytest.mark.parametrize("cls", [ChatHuggingFace, ChatLlamaCpp])
def test_images_are_told_apart_on_disk(cls, tmp_path):
    def ask(seed, folder):
        with opened(cls, "qwen3_5", prefix_cache_dir=folder) as chat:
            reply = chat.invoke([about("What? " * 9, noise(seed, (280, 280)))])
        return reply.usage_metadata["input_token_details"]["cache_read"], reply.response_metadata

    assert ask(0, tmp_path)[0] == ask(1, tmp_path)[0] == 0
    cached, warm = ask(0, tmp_path)
    assert cached > 100
    assert_same_but_for_a_tie(ask(0, None)[1], warm)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@ON_BOTH
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: flipped(data, len(data) - 2000),
        lambda data: flipped(data, 100),
        lambda data: b"\x80\x04pickle" * 1000,
    ],
    ids=["cut", "empty", "data", "description", "foreign"],
)
def test_damaged_file_costs_only_time_and_is_replaced(runs_on, damage, tmp_path):
    first = start(runs_on, tmp_path)
    [file] = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    cached, again = start(runs_on, tmp_path)
    assert cached == 0 and again["logprobs"] == first[1]["logprobs"]
    assert start(runs_on, tmp_path)[0] > 200


@ON_BOTH
def test_model_of_the_same_shape_does_not_read_anothers_files(runs_on, tmp_path):
    model, folder = load_options(runs_on, "llama")["model"], tmp_path / "cache"
    copy = (shutil.copytree if model.is_dir() else shutil.copy)(model, tmp_path / "copy")
    start(runs_on, folder, model=copy)
    [theirs] = folder.iterdir()
    weights = copy / "model.safetensors" if model.is_dir() else copy
    weights.write_bytes(flipped(weights.read_bytes(), weights.stat().st_size - 100))
    assert start(runs_on, folder, model=copy)[0] == 0
    [own] = set(folder.iterdir()) - {theirs}
    theirs.replace(own)  # Not even under its own file's name.
    assert start(runs_on, folder, model=copy)[0] == 0


@pytest.mark.parametrize(
    ("runs_on", "other"),
    [
        (LLAMA_CPP, {"type_k": "f16"}),
        (LLAMA_CPP, {"model_kwargs": {"rope_freq_base": 500.0}}),
        (TRANSFORMERS, {"dtype": "bfloat16"}),
    ],
)
def test_other_settings_have_other_files(runs_on, other, tmp_path):
    assert start(runs_on, tmp_path)[0] == start(runs_on, tmp_path, **other)[0] == 0
    assert start(runs_on, tmp_path, max_batch_size=3)[0] > 200


def test_files_are_private_and_the_least_recently_used_goes_first(tmp_path):
    def cached(mark, **options):
        return start(LLAMA_CPP, folder, system=("system", mark + SYSTEM[1]), **options)[0]

    cached("a", prefix_cache_dir=(folder := tmp_path / "new"))
    [file] = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
    (folder / "notes.txt").write_text("Mine")
    room = {"prefix_cache_disk_bytes": int(2.5 * file.stat().st_size)}
    assert [bool(cached(mark, **room)) for mark in "bacab"] == [False, True, False, True, False]
    assert len(list(folder.iterdir())) == 3 and (folder / "notes.txt").exists()


def test_full_disk(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk_cache.os, "replace", full)
    assert start(LLAMA_CPP, tmp_path)[1]["finish_reason"] == "length"
    assert not list(tmp_path.iterdir()) and "No space" in caplog.text


def script(folder, before=""):
    return f"""
        import os, langchain_localllm as local
        {before}
        model = {str(tiny_gguf("llama"))!r}
        chat = local.ChatLlamaCpp(model=model, prefix_cache_dir={str(folder)!r}, **{OPTIONS})
        reply = chat.invoke([{SYSTEM}, "Why?"])
        print(reply.usage_metadata["input_token_details"]["cache_read"] > 200, repr(reply.text))
    """


def test_kill_in_mid_write_and_processes_that_share_a_folder(tmp_path):
    killed = run_python(script(tmp_path, "os.replace = lambda *_: os.kill(os.getpid(), 9)"))
    assert killed.returncode == -9 and len(list(tmp_path.glob("partial-*"))) == 1
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(run_python, [script(tmp_path)] * 2))
    runs.append(run_python(script(tmp_path)))  # None of them closes its model.
    assert len({run.stdout.split(" ", 1)[1] for run in runs}) == 1
    assert runs[-1].stdout.startswith("True") and not any(run.stderr for run in runs)


def test_open_model_saves_while_it_is_idle(tmp_path):
    with ChatLlamaCpp(model=tiny_gguf("llama"), prefix_cache_dir=tmp_path, **OPTIONS) as chat:
        chat.invoke([SYSTEM, "Why?"])
        until(lambda: [file for file in tmp_path.iterdir() if "partial" not in file.name])


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"prefix_cache_dir": __file__}, "no folder"),
        ({"prefix_cache_disk_bytes": 5}, "needs a `prefix_cache_dir`"),
        ({"prefix_cache_dir": "cache", "prefix_cache_bytes": 0}, "above 0"),
    ],
)
def test_options_that_cannot_work_are_refused(options, advice):
    with pytest.raises(ValidationError, match=advice):
        ChatLlamaCpp(model=tiny_gguf("llama"), **options)


@ON_BOTH
def test_lora_has_files_of_its_own(runs_on, tmp_path):
    lora, folder = write_lora(runs_on, tmp_path / "lora"), tmp_path / "cache"
    options = {"model": runs_on.model(), "system": ("system", SENTENCE * 4), "question": "?"}
    cached = [start(runs_on, folder, **options, lora=own)[0] for own in (lora, False, lora)]
    assert cached[:2] == [0, 0] and cached[2] > 64


@ON_BOTH
def test_weights_are_known_by_their_content_alone(runs_on, tmp_path):
    model, folder = load_options(runs_on, "llama")["model"], tmp_path / "cache"
    copy = (shutil.copytree if model.is_dir() else shutil.copy)(model, tmp_path / "copy")
    start(runs_on, folder)
    assert start(runs_on, folder, model=copy)[0] > 200
    change_in_place(copy / "model.safetensors" if model.is_dir() else copy)
    assert start(runs_on, folder, model=copy)[0] == 0


def change_in_place(file):
    """Change one bit, and keep the size and the modification time."""
    before = file.stat()
    file.write_bytes(flipped(file.read_bytes(), before.st_size - 100))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_large_file_is_hashed_once_for_all_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(content, "_SEGMENT_BYTES", 1 << 20)
    hashed, segment = [], content._segment_digest
    monkeypatch.setattr(content, "_segment_digest", lambda *a: hashed.append(a) or segment(*a))
    (file := tmp_path / "weights").write_bytes(bytes(5 << 19))
    first = content.content_digest(file)
    content._file_digest.cache_clear()
    assert content.content_digest(file) == first and len(hashed) == 3
    version = version_of(file)
    time.sleep(0.02)  # A file system's clock is coarse.
    change_in_place(file)
    assert content.content_digest(file) != first and version_of(file) != version


def test_only_the_same_key_reads_a_file(tmp_path):
    keys = ("ann", "bob", None, "ann")
    found = [bool(start(LLAMA_CPP, tmp_path, prompt_cache_key=key)[0]) for key in keys]
    assert found == [False, False, False, True]


def cached_tokens(chat, system):
    return chat.invoke([system, "Why?"]).usage_metadata["input_token_details"]["cache_read"]


def test_restore_evicts_idle_prefixes(tmp_path, monkeypatch):
    monkeypatch.setattr("langchain_localllm._engines.llama_cpp.planning._PREFIX_CACHE_BYTES", 0)
    small = {"n_ctx": 512, "max_batch_size": 1, "prefix_cache_dir": tmp_path}
    start(LLAMA_CPP, tmp_path)
    with ChatLlamaCpp(**{**load_options(LLAMA_CPP, "llama"), **OPTIONS, **small}) as chat:
        for mark in "abc":
            assert cached_tokens(chat, ("system", mark + SENTENCE * 18)) < 64
        assert cached_tokens(chat, SYSTEM) > 200


def test_requests_list_the_folder_only_after_another_model_has_written(tmp_path, monkeypatch):
    listers, listdir = [], os.listdir

    def recording(path):
        if path == tmp_path:
            listers.append(threading.current_thread())
        return listdir(path)

    options = {**load_options(LLAMA_CPP, "llama"), **OPTIONS, "max_batch_size": 3}
    with ChatLlamaCpp(**options, prefix_cache_dir=tmp_path) as chat:
        monkeypatch.setattr(os, "listdir", recording)
        worker = chat._session.lease().worker._thread
        for count, mark in enumerate("abc", 1):
            cached_tokens(chat, ("system", mark + SYSTEM[1]))
            until(lambda count=count: len(listers) == 2 * count)  # To evict, and to index.
        assert worker not in listers
        start(LLAMA_CPP, tmp_path)
        assert cached_tokens(chat, SYSTEM) > 200 and worker in listers
