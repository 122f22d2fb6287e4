"""Saved prompts, shortened vectors and reranking, against sentence-transformers' own results."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from langchain.embeddings import init_embeddings
from langchain_core.cross_encoders import BaseCrossEncoder
from langchain_core.documents import Document
from langchain_core.exceptions import ContextOverflowError, ModelInvalidRequestError

from langchain_localllm import (
    HuggingFaceCrossEncoder,
    HuggingFaceEmbeddings,
    LlamaCppCrossEncoder,
    LlamaCppEmbeddings,
    Reranker,
    register,
)
from langchain_localllm._engines.llama_cpp import native
from langchain_localllm._engines.llama_cpp.embedder import _check_is_whole
from langchain_localllm._engines.llama_cpp.vocabulary import LlamaVocabulary
from tests.support.models import EMBEDDER, RERANKER, checkpoint, gguf
from tests.support.rerankers import one_type_checkpoint, one_type_gguf
from tests.support.scripts import SCRIPTS

QUERY = "Where is the spare key?"
TEXTS = ["Recycling is collected on Thursdays.", "The spare key is under the flowerpot.", "", "雪"]
PAIRS = [(QUERY, text) for text in TEXTS]


def close(ours, theirs):
    return np.allclose(ours, theirs, atol=1e-4)


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    folder = shutil.copytree(checkpoint(EMBEDDER), tmp_path_factory.mktemp("prompted") / "model")
    config = {"prompts": {"query": "query: ", "document": "passage: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    return folder


def test_saved_prompts_are_used_unless_a_prefix_replaces_them(prompted):
    from sentence_transformers import SentenceTransformer

    own = SentenceTransformer(str(prompted))
    assert not close(own.encode_document(TEXTS), own.encode(TEXTS))
    with HuggingFaceEmbeddings(model=prompted) as embeddings:
        assert close(embeddings.embed_query(QUERY), own.encode_query(QUERY))
        assert close(embeddings.embed_documents(TEXTS), own.encode_document(TEXTS))
        with embeddings.model_copy(update={"document_prefix": "", "query_prefix": "q "}) as old:
            assert close(old.embed_documents(TEXTS), own.encode(TEXTS))
            assert close(old.embed_query(QUERY), own.encode(f"q {QUERY}"))
        with pickle.loads(pickle.dumps(embeddings)) as stored:
            assert close(stored.embed_documents(TEXTS), own.encode_document(TEXTS))
        # A pickle of 0.1.0 goes on matching the vectors that it made.
        state, stored = embeddings.__getstate__(), HuggingFaceEmbeddings.__new__(type(embeddings))
        fields = {name: value for name, value in state["__dict__"].items() if name != "dimensions"}
        stored.__setstate__({**state, "__dict__": fields, "__pydantic_fields_set__": {"model"}})
        assert close(stored.embed_documents(TEXTS), own.encode(TEXTS))
    with HuggingFaceEmbeddings(model=prompted, dimensions=64, normalize=True) as short:
        expected = own.encode_query(QUERY, truncate_dim=64, normalize_embeddings=True)
        assert close(short.embed_query(QUERY), expected)
        with pytest.raises(ModelInvalidRequestError, match="only 384"):
            short.model_copy(update={"dimensions": 385}).embed_query(QUERY)


def test_prefix_is_the_models_prompt(tmp_path):
    """This model leaves a prompt out of its pooling, and has one that applies by default."""
    from sentence_transformers import SentenceTransformer

    saved = {"prompts": {"topic": "topic: "}, "default_prompt_name": "topic"}
    own = SentenceTransformer(str(checkpoint(EMBEDDER)), **saved)
    own.set_pooling_include_prompt(False)
    own.save(str(tmp_path), create_model_card=False)
    assert not close(own.encode(QUERY, prompt="Find: "), own.encode(f"Find: {QUERY}", prompt=""))
    prefixes = {"query_prefix": "Find: ", "document_prefix": ""}
    with HuggingFaceEmbeddings(model=tmp_path, **prefixes) as embeddings:
        assert close(embeddings.embed_query(QUERY), own.encode(QUERY, prompt="Find: "))
        assert close(embeddings.embed_documents(TEXTS), own.encode(TEXTS, prompt=""))
        with embeddings.model_copy(update={"encode_kwargs": {"prompt_name": "topic"}}) as both:
            assert close(both.embed_query(QUERY), own.encode(QUERY, prompt="topic: Find: "))
    with HuggingFaceEmbeddings(model=tmp_path) as embeddings:
        assert close(embeddings.embed_query(QUERY), own.encode_query(QUERY))


def test_empty_prefix_replaces_a_default_prompt(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(checkpoint(EMBEDDER), tmp_path / "model")
    config = {"prompts": {"topic": "topic: "}, "default_prompt_name": "topic"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    bare = SentenceTransformer(str(checkpoint(EMBEDDER))).encode(TEXTS)
    assert not close(SentenceTransformer(str(folder)).encode(TEXTS), bare)
    for kwargs in ({}, {"task": None}):
        with HuggingFaceEmbeddings(model=folder, document_prefix="", encode_kwargs=kwargs) as own:
            assert close(own.embed_documents(TEXTS), bare)


def test_windows_are_averaged_before_they_become_bits():
    texts = [TEXTS[0] * 40 + TEXTS[1] * 40, QUERY]
    with HuggingFaceEmbeddings(model=checkpoint(EMBEDDER)) as plain:
        bits = plain.model_copy(update={"encode_kwargs": {"precision": "ubinary"}})
        expected = np.packbits(np.array(plain.embed_documents(texts)) > 0, axis=1)
        assert bits.embed_documents(texts) == expected.tolist()


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_integer_vectors_have_one_scale_in_every_batch(precision):
    from sentence_transformers.util import quantize_embeddings

    texts = [f"{TEXTS[n % 2]} It is number {n}." for n in range(33)]
    with HuggingFaceEmbeddings(model=checkpoint(EMBEDDER)) as plain:
        floats = np.array(plain.embed_documents(texts), np.float32)
        ranges = np.array([floats.min(axis=0), floats.max(axis=0)])

        def embed(**kwargs):
            with HuggingFaceEmbeddings(model=plain.model, encode_kwargs=kwargs) as embeddings:
                return np.array([*embeddings.embed_documents(texts), embeddings.embed_query(QUERY)])

        floats = np.vstack([floats, plain.embed_query(QUERY)])
        expected = quantize_embeddings(floats, precision, ranges)
        assert np.abs(embed(precision=precision, ranges=ranges.tolist()) - expected).max() <= 1
        for kwargs, words in (
            ({"precision": precision}, "needs `ranges`"),
            ({"ranges": ranges}, "needs a `precision`"),
            ({"precision": precision, "ranges": [-1, 1]}, "two rows of 384"),
        ):
            with pytest.raises((ValueError, ModelInvalidRequestError), match=words):
                embed(**kwargs)


def test_scores_are_those_of_sentence_transformers():
    from sentence_transformers import CrossEncoder

    with HuggingFaceCrossEncoder(model_name=checkpoint(RERANKER), batch_size=3) as scorer:
        assert close(scorer.score(PAIRS), CrossEncoder(str(checkpoint(RERANKER))).predict(PAIRS))


def whole_gguf(repo):
    return one_type_gguf() if repo == RERANKER else gguf(repo, "f32")


@pytest.mark.parametrize(
    ("cls", "embedder", "find"),
    [
        (HuggingFaceCrossEncoder, HuggingFaceEmbeddings, checkpoint),
        (LlamaCppCrossEncoder, LlamaCppEmbeddings, whole_gguf),
    ],
)
def test_limits_threads_and_the_wrong_kind_of_model(cls, embedder, find):
    with cls(model=find(RERANKER)) as scorer, ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda pair: scorer.score([pair])[0], PAIRS))
        assert close(scorer.score(PAIRS), alone) and len(set(alone)) == len(PAIRS)
        assert scorer.score([]) == []
        with pytest.warns(UserWarning, match="longer than the 512"):
            cutting = scorer.model_copy(update={"truncate": True})
            assert np.isfinite(cutting.score([(QUERY, "word " * 600)])).all()
        with pytest.raises(ContextOverflowError):
            scorer.model_copy(update={"truncate": False}).score([(QUERY, "word " * 600)])
        with pytest.raises(ModelInvalidRequestError, match="query, document"):
            scorer.score(["ab"])
    with pytest.raises(ModelInvalidRequestError, match="closed"):
        scorer.score(PAIRS)
    with pytest.raises(ModelInvalidRequestError, match=cls.__name__):
        embedder(model=find(RERANKER))
    with pytest.raises(ModelInvalidRequestError, match=embedder.__name__):
        cls(model=find(EMBEDDER))


def test_both_engines_give_the_same_scores_and_relevance():
    documents = [Document(text) for text in TEXTS]
    with (
        HuggingFaceCrossEncoder(model=one_type_checkpoint()) as original,
        LlamaCppCrossEncoder(model=one_type_gguf()) as converted,
    ):
        logits = np.sort(original.score(PAIRS))[::-1]
        assert np.allclose(converted.score(PAIRS), original.score(PAIRS), atol=0.02)
        for scorer in (original, converted):
            kept = Reranker(model=scorer, min_score=0, top_n=None).compress_documents(
                documents, QUERY
            )
            found = [one.metadata["relevance_score"] for one in kept]
            assert np.allclose(found, 1 / (1 + np.exp(-logits)), rtol=0.02, atol=0)


def test_gguf_that_lost_a_layer_is_refused():
    with pytest.raises(ModelInvalidRequestError, match=r"pooler.*original checkpoint"):
        Reranker(model=gguf(RERANKER, "f32"))
    metadata = {**native.read_metadata(one_type_gguf()), "tokenizer.ggml.token_type_count": 2}
    assert "tokenizer.ggml.token_type_count" in native.read_metadata(one_type_gguf())
    with pytest.raises(ModelInvalidRequestError, match=r"token types.*original checkpoint"):
        _check_is_whole(one_type_gguf(), metadata)


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
def test_question_with_no_relevant_document_gets_none(activation):
    import torch

    documents, own = [*map(Document, TEXTS)], {"activation_fn": getattr(torch.nn, activation)()}
    with HuggingFaceCrossEncoder(model=checkpoint(RERANKER), model_kwargs=own) as scorer:
        reranker = Reranker(model=scorer, min_score=0.5)
        [found] = reranker.compress_documents(documents, QUERY)
        assert found.page_content == TEXTS[1] and 0.99 < found.metadata["relevance_score"] < 1
        assert reranker.compress_documents(documents, "Who wrote Hamlet?") == []


def test_min_score_on_another_librarys_cross_encoder():
    class Lengths(BaseCrossEncoder):
        def score(self, text_pairs):
            return [len(document) / 10 for _, document in text_pairs]

    reranker = Reranker(model=Lengths(), min_score=0.5)
    assert len(reranker.compress_documents([Document("a"), Document("a" * 5)], "")) == 1
    with pytest.raises(ModelInvalidRequestError, match="from 0 to 1, and Lengths gave 2"):
        reranker.compress_documents([Document("a" * 20)], "")
    state, older = reranker.__getstate__(), Reranker.__new__(Reranker)
    older.__setstate__({**state, "__dict__": {"model": Lengths(), "top_n": 3}})
    assert len(older.compress_documents([Document("a")], "")) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_fact_after_five_windows_is_found():
    filler = "Recycling is collected on Thursdays, and garden waste every other Monday. " * 190
    documents = [Document(filler[:500], id="filler"), Document(filler + TEXTS[1], id="fact")]
    with Reranker(model=checkpoint(RERANKER), min_score=0) as reranker:
        best, other = reranker.compress_documents(documents, QUERY)
    assert best.id == "fact"
    assert best.metadata["relevance_score"] > 100 * other.metadata["relevance_score"]


def test_gguf_scores_a_long_document_by_its_best_window():
    pair = QUERY, f"{TEXTS[0]} " * 30 + TEXTS[1]
    with (
        HuggingFaceCrossEncoder(
            model=one_type_checkpoint(), model_kwargs={"max_length": 48}
        ) as own,
        LlamaCppCrossEncoder(model=one_type_gguf(), n_ctx=48) as converted,
    ):
        assert converted.score([pair]) == pytest.approx(own.score([pair]), abs=0.02)
        with pytest.warns(UserWarning, match="ends are left out"):
            [cut] = converted.model_copy(update={"truncate": True}).score([pair])
        assert converted.score([pair])[0] > cut + 0.01


@pytest.mark.parametrize("truncate", [None, True])
def test_tokenizer_never_gets_a_long_query_and_document_whole(truncate, monkeypatch):
    """Cutting a pair takes it memory by the product of their lengths."""
    with HuggingFaceCrossEncoder(model=checkpoint(RERANKER), truncate=truncate) as scorer:
        with scorer._session._acquire().model.locked() as own:
            pairs = []
        monkeypatch.setattr(own, "embed", lambda t, _: pairs.extend(t) or [[0]] * len(t))
        with pytest.warns(UserWarning, match="left out"):
            scorer.score([("why " * 30_000, "so " * 3000)])
    assert max(len(text) for pair in pairs for text in pair) <= 4096


def test_gguf_reranker_reads_the_checkpoints_tokens():
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(checkpoint(RERANKER))
    with (
        LlamaCppCrossEncoder(model=one_type_gguf()) as scorer,
        scorer._session._acquire().model.locked() as read,
    ):
        for pair in pairwise(SCRIPTS.values()):
            assert read._tokens(*pair) == own(*pair)["input_ids"]


def test_rerank_template_is_filled_once_and_text_stays_text():
    with (
        LlamaCppCrossEncoder(model=one_type_gguf()) as scorer,
        scorer._session._acquire().model.locked() as own,
    ):
        plain = own._tokens("a {document}", "b")
        own._template, own._vocabulary = (
            "[CLS]{query}[SEP]{document}[SEP]",
            LlamaVocabulary(own._weights),
        )
        assert own._tokens("a {document}", "b") == plain
        assert own._tokens("a [SEP]", "[SEP] b").count(plain[-1]) == 2


async def test_reranker():
    documents = [Document(text, id=str(n), metadata={"n": n}) for n, text in enumerate(TEXTS)]
    with Reranker(model=checkpoint(RERANKER), top_n=2) as reranker:
        best, second = reranker.compress_documents(documents, QUERY)
        assert (best.id, best.metadata["n"], documents[1].metadata) == ("1", 1, {"n": 1})
        assert best.metadata["relevance_score"] > second.metadata["relevance_score"]
        with pickle.loads(pickle.dumps(reranker)) as stored:
            assert await stored.acompress_documents(documents, QUERY) == [best, second]
    with LlamaCppCrossEncoder(model=one_type_gguf()) as scorer:
        with Reranker(model=scorer, top_n=None) as reranker:
            assert len(reranker.compress_documents(documents, QUERY)) == len(documents)
        assert scorer.score(PAIRS)


def test_model_string():
    register()
    with init_embeddings(f"localllm:{gguf(EMBEDDER, 'f32')}", dimensions=8) as embeddings:
        assert len(embeddings.embed_query(QUERY)) == 8
