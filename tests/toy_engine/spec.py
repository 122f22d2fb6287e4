"""The toy engine's record and loader."""

from functools import partial

from langchain_localllm._engines.spec import SCHEDULER_OPTIONS, Claim, EngineSpec, Loader
from langchain_localllm._engines.transformers.vocabulary import TokenizerVocabulary
from langchain_localllm._runtime.loaded import LoadedModel, ModelInfo
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from tests.toy_engine.runner import NumpyLlama


def _load(folder):
    from transformers import AutoTokenizer

    runner, tokenizer = NumpyLlama(folder), AutoTokenizer.from_pretrained(folder)
    vocabulary = TokenizerVocabulary(tokenizer, len(tokenizer), [])
    info = ModelInfo(
        vocabulary=vocabulary,
        grammars=GrammarCompiler(vocabulary),
        context_length=runner.sizes["max_position_embeddings"],
        context_advice="raise `n_ctx`",
        max_running=runner.config.max_running,
        chat_templates=tokenizer.chat_template,
        sampling_defaults={},
    )
    return LoadedModel(Scheduler(runner, vocabulary), info)


def loader(options):
    folder = options._source.location
    return Loader(("toy", folder), partial(_load, folder))


TOY = EngineSpec(
    name="toy",
    title="The toy engine",
    modules=("numpy", "safetensors"),
    claims=lambda location: Claim.NONE,
    honours=SCHEDULER_OPTIONS,
    loader=f"{__name__}:loader",
)
