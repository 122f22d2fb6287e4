"""For each field of the old classes: a value, and how its effect shows."""

import os
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from langchain_core.caches import InMemoryCache
from langchain_core.rate_limiters import InMemoryRateLimiter

from tests.support.engines import CTRANSFORMERS, LLAMA_CPP, TRANSFORMERS, Tokens
from tests.support.ggml import gpt2_ggml
from tests.support.loras import write_gguf
from tests.support.models import NO_TEMPLATE, SMALL, checkpoint


@dataclass
class Effect:
    """`shows(run)` holds with the value and not without it."""

    value: Any
    shows: Any
    beside: dict = field(default_factory=dict)


@dataclass
class Harmless:
    """It asks for what happens anyway, so it is accepted and changes no result."""

    value: Any


@dataclass
class Refusal:
    value: Any


@dataclass
class Made:
    """A value that is made when it is needed, from a folder for its files."""

    make: Any


def sent(value, path, expected=None, **beside):
    """It is in the request. The conformance tests show what each engine then does with it."""
    wanted = value if expected is None else expected
    return Effect(value, lambda run: attrgetter(path)(run.request) == wanted, beside)


def loaded(value, name, expected=None):
    """It is given to the engine as that loads."""
    return Effect(
        value, lambda run: run.engine.get(name) == (value if expected is None else expected)
    )


def names_the_model(engine):
    return Effect(Made(lambda _: engine.other_model()), lambda run: run.differs)


def _load_mode(run, name):
    import llama_cpp

    return run.engine.get("load_mode") == getattr(llama_cpp, f"LLAMA_LOAD_MODE_{name}")


def _two_ggml_files(folder):
    """Unless a file is named, the smaller is taken."""
    for file in (gpt2_ggml(), gpt2_ggml(layers=2)):
        (folder / file.name).symlink_to(file)
    return folder


def _written(folder, text):
    (path := Path(folder, "file")).write_text(text)
    return str(path)


def _pipeline(_folder):
    import transformers

    return transformers.pipeline("text-generation", checkpoint(NO_TEMPLATE), top_k=7)


def _llm(_folder):
    from langchain_localllm import HuggingFacePipeline

    return HuggingFacePipeline.from_model_id(
        str(checkpoint(SMALL)), "text-generation", pipeline_kwargs={"top_k": 7}
    )


def _tokenizer(_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        checkpoint(SMALL), chat_template="!{{ messages[-1].content }}"
    )


def _drained(limiter):
    return limiter is not None and limiter.last is not None


_LANGCHAIN = {
    "name": Effect("mine", lambda run: run.trace.name == "mine"),
    "tags": Effect(["mine"], lambda run: "mine" in run.trace.tags),
    "metadata": Effect({"mine": 1}, lambda run: "mine" in run.trace.extra["metadata"]),
    "cache": Effect(
        Made(lambda _: InMemoryCache()), lambda run: run.model.cache and run.model.cache._cache
    ),
    "callbacks": Effect(
        Made(lambda _: [Tokens()]),
        lambda run: run.model.callbacks and run.model.callbacks[0].by_run,
    ),
    "custom_get_token_ids": Effect(lambda _: [1] * 99, lambda run: run.tokens == 99),
    "verbose": Effect(True, lambda run: run.told_stdout),
}
_LANGCHAIN_CHAT = {
    "rate_limiter": Effect(
        Made(lambda _: InMemoryRateLimiter(requests_per_second=1000)),
        lambda run: _drained(run.model.rate_limiter),
    ),
    "disable_streaming": Effect(True, lambda run: run.chunks == 1),
    # It fails a reply that ends without saying why, and ours always say.
    "require_finish_signal": Harmless(True),
    "streaming": Effect(True, lambda run: run.was_streamed),
    "output_version": Effect("v1", lambda run: isinstance(run.result.content, list)),
    "profile": Effect(
        {"max_input_tokens": 9}, lambda run: run.model.profile == {"max_input_tokens": 9}
    ),
}
_OF_A_REPLY = {
    **_LANGCHAIN,
    **{
        name: sent(0.5, f"sampling.{name}")
        for name in ("temperature", "top_p", "min_p", "typical_p")
    },
    **{
        name: sent(0.5, f"sampling.{name}")
        for name in ("top_a", "tfs", "presence_penalty", "frequency_penalty")
    },
    **{
        name: sent(3, f"sampling.{name}")
        for name in ("top_k", "seed", "logprobs", "prompt_logprobs")
    },
    **{name: sent(3, f"sampling.{name}", 3 * 1e-4) for name in ("eta_cutoff", "epsilon_cutoff")},
    **dict.fromkeys(("max_tokens", "max_new_tokens"), sent(3, "stopping.max_tokens")),
    **dict.fromkeys(
        ("repeat_penalty", "repetition_penalty"), sent(1.5, "sampling.repetition_penalty")
    ),
    "client": Refusal(object()),
    "stop": sent(["zzz"], "stopping.strings", ("zzz",)),
    "n": Effect(2, lambda run: len(run.generations) == 2),
    "best_of": Effect(2, lambda run: run.request.search and run.request.search.width == 2),
    "use_beam_search": Effect(
        True, lambda run: run.request.search and run.request.search.uses_beams
    ),
    "length_penalty": Effect(
        2,
        lambda run: run.request.search and run.request.search.length_penalty == 2,
        {"use_beam_search": True},
    ),
    "early_stopping": Effect(
        True,
        lambda run: run.request.search and run.request.search.early_stopping,
        {"use_beam_search": True},
    ),
    "mirostat_mode": sent(2, "sampling.mirostat_mode"),
    "mirostat_tau": sent(2, "sampling.mirostat_tau", mirostat_mode=2),
    "stop_token_ids": Effect([500], lambda run: 500 in run.request.stopping.tokens),
    "ignore_eos": sent(True, "stopping.tokens", frozenset()),
    "custom_token_bans": Effect(
        [500], lambda run: run.request.sampling.logit_bias.get(500, 0) < -100
    ),
    "logit_bias": sent({"500": 2}, "sampling.logit_bias", {500: 2}),
    "skip_special_tokens": Effect(False, lambda run: run.request.spelled_controls),
    "spaces_between_special_tokens": Effect(
        True, lambda run: run.request.spaced_controls, {"skip_special_tokens": False}
    ),
    "streaming": Harmless(True),
}
_GGUF = {
    "client": Refusal(object()),
    "n_parts": Refusal(2),
    "n_threads": loaded(3, "n_threads"),
    "n_gpu_layers": loaded(3, "n_gpu_layers"),
    "use_mlock": Effect(True, lambda run: _load_mode(run, "MMAP_MLOCK")),
    "f16_kv": Effect(False, lambda run: run.engine.get("type_k") == run.engine.get("type_v") == 0),
    "verbose": Effect(True, lambda run: "llama_model_loader" in run.stderr),
}
_LLAMA_CPP = {
    **_OF_A_REPLY,
    **_GGUF,
    "model_path": names_the_model(LLAMA_CPP),
    "lora_base": Refusal("base.gguf"),
    "lora_path": Effect(
        Made(lambda folder: str(write_gguf(folder / "lora"))), lambda run: run.request.lora
    ),
    "n_ctx": Effect(99, lambda run: run.info.context_length == 99),
    "n_batch": Effect(2, lambda run: run.widest_feed == 2),
    "logits_all": Harmless(True),
    "vocab_only": Effect(True, lambda run: run.tokens and "can only tokenize" in str(run.result)),
    "use_mmap": Effect(False, lambda run: _load_mode(run, "NONE")),
    "last_n_tokens_size": sent(5, "sampling.last_n_tokens"),
    "rope_freq_scale": loaded(0.5, "rope_freq_scale"),
    "rope_freq_base": loaded(500.0, "rope_freq_base"),
    "model_kwargs": loaded({"n_ubatch": 64, "n_threads": 1}, "n_ubatch", 64),
    "grammar": Effect('root ::= "no"', lambda run: run.text == "no"),
    "grammar_path": Effect(
        Made(lambda folder: _written(folder, 'root ::= "no"')), lambda run: run.text == "no"
    ),
    "suffix": Effect("<end>", lambda run: run.text.endswith("<end>")),
    "echo": Effect(True, lambda run: run.text.startswith(run.prompt)),
}
_SERVING = {
    **_OF_A_REPLY,
    "model": loaded(Made(lambda _: str(checkpoint(NO_TEMPLATE))), "is_distilgpt2", True),
    "tensor_parallel_size": loaded(2, "tensor_parallel_size"),
    "trust_remote_code": loaded(True, "trust_remote_code"),
    "dtype": loaded("half", "dtype"),
    "download_dir": loaded("weights", "download_dir", os.path.abspath("weights")),
    "quantization": loaded("awq", "quantization"),
    **dict.fromkeys(("vllm_kwargs", "aphrodite_kwargs"), loaded({"seed": 5}, "seed", 5)),
}
_TRANSFORMERS = {
    **_OF_A_REPLY,
    "model_id": names_the_model(TRANSFORMERS),
    "model_kwargs": sent({"temperature": 0.5, "max_length": 64}, "sampling.temperature", 0.5),
}
CASES = {
    "LlamaCpp": _LLAMA_CPP,
    "ChatLlamaCpp": {
        **_LLAMA_CPP,
        **_LANGCHAIN_CHAT,
        "suffix": Refusal("x"),
        "echo": Refusal(True),
    },
    "LlamaCppEmbeddings": {
        **_GGUF,
        "model_path": Effect(
            Made(lambda _: LLAMA_CPP.other_model()), lambda run: len(run.result) == 64
        ),
        "n_ctx": Effect(4, lambda run: run.differs),
        "n_batch": loaded(1024, "n_batch"),
        "seed": Harmless(3),
        "device": loaded("cpu", "n_gpu_layers", 0),
        "logits_all": Refusal(True),
        "vocab_only": Refusal(True),
    },
    "VLLM": _SERVING,
    "Aphrodite": _SERVING,
    "CTransformers": {
        **_OF_A_REPLY,
        "model": names_the_model(CTRANSFORMERS),
        "model_type": Effect("mpt", lambda run: "model_type='mpt'" in str(run.result)),
        "model_file": Effect(
            "distilgpt2-ggml.bin", lambda run: not run.differs, {"model": Made(_two_ggml_files)}
        ),
        "config": sent({"max_new_tokens": 3}, "stopping.max_tokens", 3),
        "lib": Effect("basic", lambda run: "basic" in run.engine.get("lib", "")),
    },
    "HuggingFacePipeline": {
        **_TRANSFORMERS,
        "pipeline": sent(Made(_pipeline), "sampling.top_k", 7),
        "pipeline_kwargs": sent({"top_k": 7}, "sampling.top_k", 7),
        "batch_size": Effect(2, lambda run: run.info.max_running == 2),
    },
    "ChatHuggingFace": {
        **_TRANSFORMERS,
        **_LANGCHAIN_CHAT,
        "llm": sent(Made(_llm), "sampling.top_k", 7),
        "tokenizer": Effect(Made(_tokenizer), lambda run: len(run.request.prompt) < 12),
        "logprobs": sent(True, "sampling.logprobs", 0),
        "top_logprobs": sent(2, "sampling.logprobs", logprobs=True),
        "stream_usage": Harmless(True),
    },
    "HuggingFaceEmbeddings": {
        "model_name": Effect(
            Made(lambda _: str(checkpoint(SMALL))), lambda run: len(run.result) == 576
        ),
        "cache_folder": loaded("models", "cache_folder", os.path.abspath("models")),
        "model_kwargs": Effect(
            {"device": "cpu", "truncate_dim": 8}, lambda run: len(run.result) == 8
        ),
        "encode_kwargs": Effect({"truncate_dim": 8}, lambda run: len(run.result) == 8),
        "query_encode_kwargs": Effect({"truncate_dim": 8}, lambda run: len(run.result) == 8),
        "multi_process": loaded(True, "has_pool"),
        "show_progress": Effect(True, lambda run: "Embedding" in run.stderr),
    },
}
