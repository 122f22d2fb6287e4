"""The real engines, behind one interface."""

import os
from importlib.util import find_spec
from pathlib import Path

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler

import langchain_localllm as local
from langchain_localllm._engines.hardware import is_apple_silicon
from langchain_localllm._engines.mlx import spec as mlx_spec
from tests.support.ggml import gpt2_ggml
from tests.support.mlx import mlx_checkpoint, speed_up_cpu_build, tiny_mlx_checkpoint
from tests.support.models import LARGE, SMALL, checkpoint, gguf

# In float32 the large model takes 7 GB, but a CPU that emulates bfloat16 is far slower in that.
_CPU = Path("/proc/cpuinfo")
LARGE_DTYPE = "float32" if _CPU.exists() and "bf16" not in _CPU.read_text() else "bfloat16"


class Engine:
    """What the tests need beside an engine's record: its classes, and a model for it."""

    llm_class = chat_class = None
    batches = True
    is_trained = follows_instructions = True
    trained_context = 8192
    chat_options = {}  # noqa: RUF012
    _held = None

    @property
    def name(self):
        return self.chat_class.provider

    def model(self, repo=SMALL):
        return str(checkpoint(repo))

    def other_model(self):
        """One with other weights, which loads under the same options."""
        from tests.support.tiny import tiny_checkpoint

        return str(tiny_checkpoint("llama"))

    def load_options(self, repo=SMALL):
        return {"model": self.model(repo)}

    def exact(self):
        """Load options under which batching changes logits by float32's rounding only."""
        return self.load_options()

    def hold(self, repo=SMALL):
        """Keep one model loaded from test to test."""
        if self._held is None or self._held.model != self.model(repo):
            self.release()
            self._held = self.llm_class(**self.load_options(repo))

    def release(self):
        if self._held:
            self._held.close()
        self._held = None

    def llm(self, repo=SMALL, **options):
        self.hold(repo)
        return self.llm_class(**{**self.load_options(repo), "temperature": 0, **options})

    def chat(self, repo=SMALL, **options):
        self.hold(repo)
        defaults = {**self.load_options(repo), **self.chat_options, "temperature": 0}
        return self.chat_class(**{**defaults, **options})


class LlamaCpp(Engine):
    llm_class, chat_class = local.LlamaCpp, local.ChatLlamaCpp

    def model(self, repo=SMALL):
        return str(gguf(repo))

    def other_model(self):
        from tests.support.tiny import tiny_gguf

        return str(tiny_gguf("llama"))

    def exact(self):
        cache = {"type_k": "f32", "type_v": "f32", "flash_attn": False, "n_ctx": 1024}
        return {"model": str(gguf(SMALL, "f32")), **cache}


class Transformers(Engine):
    llm_class, chat_class = local.HuggingFacePipeline, local.ChatHuggingFace

    def load_options(self, repo=SMALL):
        return {"model": self.model(repo), **({"dtype": LARGE_DTYPE} if repo == LARGE else {})}


class Vllm(Engine):
    llm_class, chat_class = local.VLLM, local.ChatVLLM
    trained_context = 4096

    def engine_kwargs(self, repo=SMALL):
        return {
            "enforce_eager": True,
            "kv_cache_memory_bytes": (2048 if repo == LARGE else 512) << 20,
        }

    def load_options(self, repo=SMALL):
        return {
            "model": self.model(repo),
            "dtype": LARGE_DTYPE if repo == LARGE else "float32",
            "max_model_len": self.trained_context,
            f"{self.name}_kwargs": self.engine_kwargs(repo),
        }


class Aphrodite(Vllm):
    llm_class, chat_class = local.Aphrodite, local.ChatAphrodite

    def engine_kwargs(self, repo=SMALL):
        return {
            **super().engine_kwargs(repo),
            "worker_cls": "tests.support.aphrodite_cpu.Worker",
            "compilation_config": {"custom_ops": ["none"]},
        }


class CTransformers(Engine):
    """It runs distilgpt2 wherever the others run SmolLM2."""

    llm_class, chat_class = local.CTransformers, local.ChatCTransformers
    batches = follows_instructions = False
    trained_context = 1024
    chat_options = {"chat_template": "vicuna"}  # noqa: RUF012

    def model(self, repo=SMALL):
        return str(gpt2_ggml())

    def other_model(self):
        return str(gpt2_ggml(layers=2))

    def load_options(self, repo=SMALL):
        return {"model": self.model(), "model_type": "gpt2"}


class Mlx(Engine):
    llm_class, chat_class = local.MLXPipeline, local.ChatMLX

    def model(self, repo=SMALL):
        return str(mlx_checkpoint(repo))

    def exact(self):
        # That is the default on a CPU, where other options would load the model a second time.
        return {**self.load_options(), **({"dtype": "float32"} if is_apple_silicon() else {})}


class RandomMlx(Mlx):
    """It runs one family's small random-weight model wherever the others run trained ones."""

    is_trained = follows_instructions = False
    trained_context = 2048

    def __init__(self, family):
        self.family = family

    def model(self, repo=SMALL):
        return str(tiny_mlx_checkpoint(self.family))

    def other_model(self):
        return str(tiny_mlx_checkpoint("lfm2" if self.family == "llama" else "llama"))


LLAMA_CPP, TRANSFORMERS, CTRANSFORMERS = LlamaCpp(), Transformers(), CTransformers()
VLLM, APHRODITE, MLX = Vllm(), Aphrodite(), Mlx()
# vLLM and Aphrodite each have an environment of their own. The other three share one.
ENGINES = [engine for engine in (VLLM, APHRODITE) if find_spec(engine.name)] or [
    LLAMA_CPP,
    TRANSFORMERS,
    CTRANSFORMERS,
]
# MLX is installed beside those three, but is tested only on request: "trained", or a family.
if weights := os.environ.get("LOCALLLM_TEST_MLX"):
    speed_up_cpu_build()
    ENGINES = [MLX if weights == "trained" else RandomMlx(weights)]
else:  # On a Mac, it would otherwise take the checkpoints that are meant for transformers.
    mlx_spec.distributions = lambda name: []
if os.environ.get("LOCALLLM_TEST_TOY"):
    from tests.toy_engine import ChatToy, Toy

    ENGINES = [Engine()]
    ENGINES[0].llm_class, ENGINES[0].chat_class = Toy, ChatToy


class Tokens(BaseCallbackHandler):
    def __init__(self):
        self.by_run = {}

    def on_llm_new_token(self, token, *, run_id, **_):
        self.by_run[run_id] = self.by_run.get(run_id, "") + token


class AsyncTokens(AsyncCallbackHandler):
    def __init__(self):
        self.by_run = {}

    async def on_llm_new_token(self, token, *, run_id, **_):
        self.by_run[run_id] = self.by_run.get(run_id, "") + token


def info(llm, prompt, **options):
    """The text of a completion, with its finish reason, usage and log-probabilities."""
    generation = llm.generate([prompt], **options).generations[0][0]
    return {"text": generation.text, **generation.generation_info}


def assert_same_but_for_a_tie(first, second, tolerance=2e-3):
    """Two greedy runs with `logprobs=2` may part only where the two best tokens were level."""
    entries = [run["logprobs"]["content"] for run in (first, second)]
    for one, other in zip(*entries, strict=False):
        assert abs(one["logprob"] - other["logprob"]) < tolerance
        if one["bytes"] != other["bytes"]:
            best, runner_up = one["top_logprobs"]
            assert best["logprob"] - runner_up["logprob"] < tolerance
            return
    assert len(entries[0]) == len(entries[1]) > 0
