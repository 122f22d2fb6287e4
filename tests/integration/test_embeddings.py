"""all-MiniLM-L6-v2 on llama.cpp and sentence-transformers, and random weights on ctransformers."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError
from langchain_tests.integration_tests import EmbeddingsIntegrationTests
from langchain_tests.unit_tests import EmbeddingsUnitTests

from langchain_localllm import CTransformersEmbeddings, HuggingFaceEmbeddings, LlamaCppEmbeddings
from langchain_localllm._engines.llama_cpp import native
from langchain_localllm._engines.llama_cpp.wordpiece import WordPieceTokenizer
from tests.support.ggml import gpt2_ggml, llama_of_2023
from tests.support.models import EMBEDDER, SMALL, checkpoint, convert, gguf
from tests.support.scripts import SCRIPTS

CASED = "google-bert/bert-base-multilingual-cased"
TEXTS = ["The cat sat on the mat.", "Two\nlines, with Ünïcode 雪", "", "A longer text. " * 5, "Hi"]
FACT = "Penguins huddle on the Antarctic ice to keep their eggs warm."
OPTIONS = {
    LlamaCppEmbeddings: lambda: {"model": gguf(EMBEDDER, "f32")},
    HuggingFaceEmbeddings: lambda: {"model": checkpoint(EMBEDDER)},
    CTransformersEmbeddings: lambda: {
        "model": llama_of_2023(),
        "model_type": "llama",
        "n_ctx": 256,
    },
}


@pytest.fixture(scope="module", params=OPTIONS, ids=lambda cls: cls.provider)
def embeddings(request):
    with request.param(**OPTIONS[request.param]()) as model:
        yield model


class Standard:
    @property
    def embeddings_class(self):
        return self.tested

    @property
    def embedding_model_params(self):
        return OPTIONS[self.tested]()

    @property
    def init_from_env_params(self):
        return {"HF_TOKEN": "from-env"}, self.embedding_model_params, {"token": "from-env"}


for cls in OPTIONS:
    for suite in (EmbeddingsUnitTests, EmbeddingsIntegrationTests):
        name = f"Test{cls.__name__}{suite.__name__.removeprefix('Embeddings')}"
        globals()[name] = type(name, (Standard, suite), {"tested": cls})


def test_vectors_are_those_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "Some words. " * 60]
    own = SentenceTransformer(str(checkpoint(EMBEDDER))).encode(texts)
    with HuggingFaceEmbeddings(model=checkpoint(EMBEDDER)) as embeddings:
        difference = np.abs(embeddings.embed_documents(texts) - own).max()
    with LlamaCppEmbeddings(model=gguf(EMBEDDER, "f32"), normalize=True) as embeddings:
        cosine = (embeddings.embed_documents(texts) * own).sum(axis=1).min()
    print(f"largest difference {difference:.1e}, lowest cosine of the GGUF {cosine:.6f}")
    assert difference < 1e-3 and cosine > 0.999


def test_gguf_gives_the_checkpoints_vector_in_every_script():
    texts = list(SCRIPTS.values())
    with (
        HuggingFaceEmbeddings(model=checkpoint(EMBEDDER)) as original,
        LlamaCppEmbeddings(model=gguf(EMBEDDER, "f32"), normalize=True) as converted,
    ):
        products = np.multiply(original.embed_documents(texts), converted.embed_documents(texts))
    cosines = dict(zip(SCRIPTS, products.sum(axis=1), strict=True))
    print(f"lowest cosine {min(cosines.values()):.6f}")
    assert not {script: cosine for script, cosine in cosines.items() if cosine < 0.9999}


def converted_vocabulary(tokenizer, folder):
    """Return the vocabulary and the metadata of a GGUF file with this tokenizer and no weights."""
    tokenizer.save_pretrained(folder)
    config = json.loads((checkpoint(EMBEDDER) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": len(tokenizer)}))
    convert(folder, path := folder / "vocabulary.gguf", "f32", "--vocab-only")
    native.initialize()
    return native.Weights(path, {"vocab_only": True}), native.read_metadata(path)


@pytest.mark.parametrize(
    ("repo", "options"),
    [(EMBEDDER, {}), (EMBEDDER, {"strip_accents": False}), (CASED, {})],
    ids=["uncased", "uncased with accents", "cased"],
)
def test_wordpiece_tokens_are_the_checkpoints(repo, options, tmp_path):
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(repo, **options)
    own.add_tokens(["co2-free"])
    # Under this name, the converter takes a tokenizer that is not on its list.
    weights, metadata = converted_vocabulary(own, tmp_path / "tiny-bert")
    every_character = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    texts = [*SCRIPTS.values(), "A co2-free day", " a".join(every_character)]
    # An older file does not say whether its model is cased.
    older = {key: value for key, value in metadata.items() if ".normalizer." not in key}
    for known in [metadata] if options else [metadata, older]:
        tokenizer = WordPieceTokenizer(weights, known)
        for text in texts:
            assert tokenizer.encode(text) == own.encode(text, add_special_tokens=False)
        assert not {*tokenizer.encode("[CLS] a [SEP] [MASK]")} & {*own.all_special_ids}


def test_batches_and_threads_match_one_at_a_time(embeddings):
    alone = np.array([embeddings.embed_query(text) for text in TEXTS])
    assert alone.ndim == 2 and len({tuple(row) for row in alone}) == len(TEXTS)
    with ThreadPoolExecutor(4) as pool:
        for together in pool.map(embeddings.embed_documents, [TEXTS * 8, *[TEXTS] * 3]):
            assert np.allclose(together[-len(TEXTS) :], alone, atol=5e-3)
    assert embeddings.embed_documents([]) == []


def test_prefixes_normalisation_and_pickling(embeddings):
    options = {"query_prefix": "q: ", "document_prefix": "d: ", "normalize": True}
    with pickle.loads(pickle.dumps(embeddings.model_copy(update=options))) as other:
        assert other._session._acquire().model is embeddings._session._acquire().model
        for got, text in (
            (other.embed_query("Hi"), "q: Hi"),
            (other.embed_documents(["Hi"])[0], "d: Hi"),
        ):
            plain = np.array(embeddings.embed_query(text))
            assert np.allclose(got, plain / np.linalg.norm(plain), atol=1e-5)


def test_long_text_is_cut_with_a_warning_or_refused(embeddings):
    long, cutting = "word " * 600, embeddings.model_copy(update={"truncate": True})
    with pytest.warns(UserWarning, match=r"1 of 2 texts.*index 1"):
        _, cut = cutting.embed_documents(["Hi", long])
    with pytest.warns(UserWarning):
        assert np.allclose(cut, cutting.embed_query(long + "and more"), atol=5e-3)
    with pytest.raises(ContextOverflowError, match="truncate=True"):
        embeddings.model_copy(update={"truncate": False}).embed_query(long)


@pytest.fixture
def counted(embeddings, monkeypatch):
    """The length of each text that the engine is given from now on, to count or to embed."""
    lengths = []
    with embeddings._session._acquire().model.locked() as own:
        count, embed = own.count, own.embed
    monkeypatch.setattr(own, "count", lambda t, o: lengths.append(len(t)) or count(t, o))
    monkeypatch.setattr(own, "embed", lambda t, o: lengths.extend(map(len, t)) or embed(t, o))
    return lengths


def test_cutting_a_huge_text_reads_only_its_start(embeddings, counted):
    with pytest.warns(UserWarning, match="ends are left out"):
        embeddings.model_copy(update={"truncate": True}).embed_query("word " * 1_980_000)
    assert 0 < sum(counted) < 10_000


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_fact_after_five_windows_moves_the_vector(embeddings):
    line = "The committee met on Thursday to go through the budget. "
    filler = line * (5 * embeddings.max_input_tokens // embeddings.get_num_tokens(line))
    short, plain, telling = embeddings.embed_documents(["Hi", filler, filler + FACT])
    assert np.allclose(short, embeddings.embed_query("Hi"), atol=5e-3)
    fact = np.array(embeddings.embed_query(FACT))
    before, after = (fact @ vector / np.linalg.norm(vector) for vector in (plain, telling))
    assert after > before
    if isinstance(embeddings, HuggingFaceEmbeddings):
        assert np.linalg.norm(telling) == pytest.approx(1)  # As this model's own vectors are.


def test_limit_and_count_tell_what_fits(embeddings):
    strict = embeddings.model_copy(update={"truncate": False, "document_prefix": "a passage:\n"})
    assert strict.get_num_tokens("") == 0 and strict.max_input_tokens < embeddings.max_input_tokens
    texts = ("." + " a" * n for n in range(strict.max_input_tokens, 0, -1))
    longest = next(text for text in texts if strict.get_num_tokens(text) <= strict.max_input_tokens)
    assert strict.embed_documents([longest])
    with pytest.raises(ContextOverflowError):
        strict.embed_documents([longest + " a a"])


def test_bad_input(embeddings):
    for texts, match in (("Hi", "embed_query"), ([None], "NoneType"), (["\ud800"], "surrogate")):
        with pytest.raises(ModelInvalidRequestError, match=match):
            embeddings.embed_documents(texts)
    assert len(embeddings.embed_query("a\0b")) == len(embeddings.embed_query("a"))


def test_decoder_is_pooled_on_llama_cpp():
    vectors = []
    for pooling in (None, "last"):
        with LlamaCppEmbeddings(model=gguf(SMALL), n_ctx=64, pooling=pooling) as embeddings:
            vectors.append(embeddings.embed_documents(TEXTS))
    assert np.shape(vectors) == (2, len(TEXTS), 576) and vectors[0][0] != vectors[1][0]


def test_ctransformers_says_which_models_it_embeds():
    with pytest.raises(ModelInvalidRequestError, match="Llama and Falcon"):
        CTransformersEmbeddings(model=gpt2_ggml(), model_type="gpt2")


@pytest.mark.slow
def test_several_processes_end_with_the_model():
    def workers():
        return [c for c in psutil.Process().children() if "spawn_main" in str(c.cmdline())]

    with HuggingFaceEmbeddings(model=checkpoint(EMBEDDER), multi_process=True) as embeddings:
        assert np.shape(embeddings.embed_documents(TEXTS)) == (len(TEXTS), 384) and workers()
    assert not workers()
