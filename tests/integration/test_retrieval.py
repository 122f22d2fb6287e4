"""Saved prompts, shortened vectors and reranking, against sentence-transformers' own results."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from langchain.embeddings import init_embeddings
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
from langchain_localllm._engines.llama_cpp.vocabulary import LlamaVocabulary
from tests.support.models import EMBEDDER, RERANKER, checkpoint, gguf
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


@pytest.mark.parametrize(
    ("cls", "embedder", "find"),
    [
        (HuggingFaceCrossEncoder, HuggingFaceEmbeddings, checkpoint),
        (LlamaCppCrossEncoder, LlamaCppEmbeddings, lambda repo: gguf(repo, "f32")),
    ],
)
def test_limits_threads_and_the_wrong_kind_of_model(cls, embedder, find):
    with cls(model=find(RERANKER)) as scorer, ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda pair: scorer.score([pair])[0], PAIRS))
        assert close(scorer.score(PAIRS), alone) and len(set(alone)) == len(PAIRS)
        assert scorer.score([]) == []
        with pytest.warns(UserWarning, match="longer than the 512"):
            assert np.isfinite(scorer.score([(QUERY, "word " * 600)])).all()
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


def test_gguf_scores_are_those_of_llama_server():
    """From `llama-server --reranking` on this file. Its converter spoils the ranking."""
    with LlamaCppCrossEncoder(model=gguf(RERANKER, "f32")) as scorer:
        assert np.allclose(scorer.score(PAIRS), [-0.08417, -0.00529, -0.02165, -0.03824], atol=5e-4)


def test_gguf_reranker_reads_the_checkpoints_tokens():
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(checkpoint(RERANKER))
    with (
        LlamaCppCrossEncoder(model=gguf(RERANKER, "f32")) as scorer,
        scorer._session._acquire().model.locked() as read,
    ):
        for pair in pairwise(SCRIPTS.values()):
            assert read._tokens(*pair) == own(*pair)["input_ids"]


def test_rerank_template_is_filled_once_and_text_stays_text():
    with (
        LlamaCppCrossEncoder(model=gguf(RERANKER, "f32")) as scorer,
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
    with LlamaCppCrossEncoder(model=gguf(RERANKER, "f32")) as scorer:
        with Reranker(model=scorer, top_n=None) as reranker:
            assert len(reranker.compress_documents(documents, QUERY)) == len(documents)
        assert scorer.score(PAIRS)


def test_model_string():
    register()
    with init_embeddings(f"localllm:{gguf(EMBEDDER, 'f32')}", dimensions=8) as embeddings:
        assert len(embeddings.embed_query(QUERY)) == 8
