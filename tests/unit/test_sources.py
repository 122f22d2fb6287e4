"""Paths, Hugging Face ids and the choice of a file and an engine."""

import pytest
from langchain_core.exceptions import ModelInvalidRequestError, ModelNotFoundError

from langchain_localllm import load_chat_model
from langchain_localllm._engines.registry import engine_for
from langchain_localllm._hub.gguf import choose_file, find_gguf
from langchain_localllm._hub.sources import HubId, Source, locate

FILES = [
    "README.md",
    "mmproj-m-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m-Q6_K_L.gguf",
    "m-Q6_K.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    "model", [r"C:\m.gguf", "C:/models/m.gguf", "C:m.gguf", "models/m.gguf", "./m", "a/b/c"]
)
def test_missing_path_is_not_taken_for_an_id(model):
    with pytest.raises(ModelNotFoundError, match="Give the path"):
        locate(model)


def test_id_with_and_without_a_quantisation():
    assert locate("owner/repo-3.5:Q4_K_M") == HubId("owner/repo-3.5", "Q4_K_M")
    assert locate("gpt2") == HubId("gpt2", None)


def test_home_is_expanded(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "m").touch()
    assert locate("~/m") == (tmp_path / "m").resolve()


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        (None, FILES[2]),
        ("q4_k_m", FILES[2]),
        ("Q6_K", FILES[5]),
        ("Q8_0", FILES[7]),
        (FILES[4], FILES[4]),
    ],
)
def test_choice_of_file(variant, name):
    assert choose_file(FILES, variant, "owner/repo") == name


def test_no_match_lists_the_choices():
    with pytest.raises(ModelNotFoundError, match=r"Q2_K.*m-Q6_K.gguf"):
        choose_file(FILES, "Q2_K", "owner/repo")


@pytest.mark.parametrize(
    ("head", "advice"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"tjgg....", "old GGML"),
        (b"", "ChatHuggingFace"),
    ],
)
def test_wrong_format_says_what_to_do(tmp_path, head, advice):
    (path := tmp_path / "m.gguf").write_bytes(head)
    with pytest.raises(ModelInvalidRequestError, match=advice):
        find_gguf(Source(path))


def test_engine_suits_the_model(tmp_path):
    assert engine_for(HubId("owner/m-GGUF", None)).name == "llamacpp"
    assert engine_for(HubId("owner/m", "Q8_0")).name == "llamacpp"
    assert engine_for(HubId("owner/m", None)).name == "transformers"
    for name in ("m.gguf", "config.json"):
        (tmp_path / name).touch()
    assert engine_for(tmp_path).name == "llamacpp"
    with pytest.raises(ModelInvalidRequestError, match="llamacpp, transformers"):
        load_chat_model("owner/m", backend="llama")


@pytest.mark.parametrize("names", [["Model.GGUF"], ["model.gguf", "._model.gguf"]])
def test_folder_with_one_model(tmp_path, names):
    for name in names:
        (tmp_path / name).write_bytes(b"GGUF")
    assert find_gguf(Source(tmp_path)).name == names[0] and engine_for(tmp_path).name == "llamacpp"


@pytest.mark.parametrize("side", ["mtp-", "eagle3-", "dflash-", "dspark-", "mmproj-", "imatrix-"])
def test_side_file_is_never_taken_for_the_model(side):
    names = ["the-long-name-Q8_0.gguf", f"{side}Q8_0.gguf", f"sub/{side}Q4_K_M.gguf"]
    assert choose_file(names, None, "a/b") == choose_file(names, "Q8_0", "a/b") == names[0]


def test_owners_name_says_nothing_of_the_format():
    assert engine_for(HubId("ggml-org/gemma-GGUF", None)).name == "llamacpp"
    assert engine_for(HubId("ggml-org/gemma", None)).name == "transformers"
    assert engine_for(HubId("marella/gpt-2-ggml", None)).name == "ctransformers"
