"""Tells embedding models and cross-encoders from chat models, and describes them for `info`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_localllm._engines.llama_cpp.spec import LLAMA_CPP
from langchain_localllm._engines.registry import engine_for
from langchain_localllm._engines.spec import require_engine
from langchain_localllm._hub.gguf import find_gguf
from langchain_localllm._hub.sources import Source, locate, read_json
from langchain_localllm._langchain.base import LocalModel, session_of
from langchain_localllm._langchain.encoders import LocalCrossEncoder, LocalEmbeddings
from langchain_localllm._langchain.loader import _class_for

_GGUF_RANK_POOLING = 4


def load_if_encoder(model: str, options: Mapping[str, Any]) -> LocalModel | None:
    """Load an embedding model or a cross-encoder. Return None if the files show neither."""
    source = Source(locate(model), options.get("revision"), options.get("token"))
    is_gguf = engine_for(source.location) is LLAMA_CPP
    if not (kind := _kind_of_gguf(source) if is_gguf else _kind_of_checkpoint(source)):
        return None
    engine = engine_for(source.location, lambda spec: bool(spec.cross_encoder_loader))
    return _class_for(kind, engine)(**{**options, "model": model})


def describe(encoder: Any) -> Iterator[tuple[str, object]]:
    yield "Model", encoder.model
    yield "Class", type(encoder).__name__
    if isinstance(encoder, LocalEmbeddings):
        yield "Kind", f"embeddings, of {len(encoder.embed_query('a'))} dimensions"
    else:
        yield "Kind", "reranker"
    limit, size = session_of(encoder).limit_and_size()
    yield "Context", f"{limit} tokens"
    yield "Weights", f"{size / 1e9:.2f} GB"


def _kind_of_gguf(source: Source) -> type[LocalModel] | None:
    require_engine(LLAMA_CPP.name, *LLAMA_CPP.modules)
    from langchain_localllm._engines.llama_cpp import ggml, native

    native.initialize()
    metadata = native.read_metadata(find_gguf(source))
    family = metadata["general.architecture"]
    pooling = metadata.get(f"{family}.pooling_type")
    has_head = metadata[ggml.TENSORS].keys() & {"cls.weight", "cls.output.weight"}
    if pooling == _GGUF_RANK_POOLING or (has_head and not pooling):
        return LocalCrossEncoder
    is_bidirectional = metadata.get(f"{family}.attention.causal") is False
    return LocalEmbeddings if pooling or is_bidirectional else None


def _kind_of_checkpoint(source: Source) -> type[LocalModel] | None:
    config = _read_config(source, "config.json") or {}
    architecture = str((config.get("architectures") or [""])[0])
    if _read_config(source, "modules.json"):
        own = _read_config(source, "config_sentence_transformers.json") or {}
        return LocalCrossEncoder if own.get("model_type") == "CrossEncoder" else LocalEmbeddings
    if architecture.endswith("ForSequenceClassification"):
        return LocalCrossEncoder
    has_no_head = architecture.endswith("Model") and "LMHead" not in architecture
    is_encoder = architecture.endswith("ForMaskedLM") or (has_no_head and "auto_map" not in config)
    return LocalEmbeddings if is_encoder else None


def _read_config(source: Source, name: str) -> Any:
    """Return a checkpoint's JSON file, or None. The load that follows explains any failure."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        if isinstance(location := source.location, Path):
            return read_json(location / name)
        return read_json(Path(hf_hub_download(location.repo, name, **source.hub_kwargs)))
    return None
