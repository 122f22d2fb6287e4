"""The real engines, behind one interface."""

from dataclasses import dataclass

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler

from langchain_localllm import ChatHuggingFace, ChatLlamaCpp, HuggingFacePipeline, LlamaCpp
from tests.support.models import LARGE, SMALL, checkpoint, gguf


@dataclass(frozen=True)
class Engine:
    name: str
    llm_class: type
    chat_class: type

    def model(self, repo=SMALL):
        return str(gguf(repo) if self.name == "llamacpp" else checkpoint(repo))

    def load_options(self, repo):
        # In float32 the large model takes 7 GB, and twice the time.
        halved = {"dtype": "bfloat16"} if repo == LARGE and self.name == "transformers" else {}
        return {"model": self.model(repo), **halved}

    def exact(self):
        """Load options under which batching changes logits by float32's rounding only."""
        if self.name == "llamacpp":
            return {
                "model": str(gguf(SMALL, "f32")),
                "type_k": "f32",
                "type_v": "f32",
                "flash_attn": False,
                "n_ctx": 1024,
            }
        return {"model": self.model()}

    def llm(self, **options):
        return self.llm_class(**{"model": self.model(), "temperature": 0, **options})

    def chat(self, **options):
        return self.chat_class(**{"model": self.model(), "temperature": 0, **options})


LLAMA_CPP = Engine("llamacpp", LlamaCpp, ChatLlamaCpp)
TRANSFORMERS = Engine("transformers", HuggingFacePipeline, ChatHuggingFace)
ENGINES = [LLAMA_CPP, TRANSFORMERS]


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
