"""Ours on its defaults, and each peer at its best settings, behind one interface."""

import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from langchain_core.messages import AIMessage

from benchmarks import llama_server, ollama_server
from benchmarks.workloads import GENERAL
from langchain_localllm import load_chat_model
from langchain_localllm._engines.hardware import find_gpu, performance_cores

SERVER_FLAGS = {
    "1 slot": ["-np", "1"],
    "plain": [],
    "16 slots": ["-np", "16", "--kv-unified"],
    "16 caches": ["-np", "16", "--no-kv-unified"],
    **{
        f"drafts of {length}": [
            *("-np", "1", "--spec-type", "ngram-simple"),
            *("--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", str(length)),
        ]
        for length in (3, 8)
    },
    # Drafts from all earlier requests. They are short because a CPU pays for each drafted token.
    "pooled drafts": [
        *("-np", "1", "--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", "6"),
        *("--spec-ngram-mod-n-min", "1", "--spec-ngram-mod-n-max", "3"),
    ],
}
# On a CPU, plain attention is faster for a few tokens after a long prompt. The last flag wins.
SERVER_FLAGS["pooled drafts, no flash attention"] = [*SERVER_FLAGS["pooled drafts"], "-fa", "off"]


class Side:
    def __init__(self, chat):
        self.chat = chat

    def begin_round(self, fresh):
        """Make sure that no earlier reply can serve as a draft."""

    def call_options(self, tokens, **sampling):
        """Return a call's keyword arguments, in this side's own names."""
        return {"max_tokens": tokens, **sampling}

    def ask(self, messages, tokens):
        return self.chat.invoke(messages, **self.call_options(tokens))

    def ask_all(self, conversations, tokens, **sampling):
        config = {"max_concurrency": 16}
        return self.chat.batch(conversations, config, **self.call_options(tokens, **sampling))

    def call(self, messages, tools, tokens):
        return self.chat.bind_tools(tools).invoke(messages, **self.call_options(tokens))

    def read(self, messages, tools):
        """Put a prompt into the cache."""
        self.call(messages, tools, 1)

    def extract(self, messages, schema, tokens):
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return self.chat.invoke(messages, response_format=shape, **self.call_options(tokens))


class Ours(Side):
    cache_key = None

    def begin_round(self, fresh):
        self.cache_key = fresh

    def call_options(self, tokens, **sampling):
        return super().call_options(tokens, prompt_cache_key=self.cache_key, **sampling)

    def read(self, messages, tools):
        # The turn that follows is reviewed. A review of this reply too would be paid twice.
        options = self.call_options(1, review_calls=False)
        with warnings.catch_warnings(action="ignore"):  # About the call that is cut off.
            self.chat.bind_tools(tools).invoke(messages, **options)


class LlamaServer(Side):
    def __init__(self, model, flags, stack):
        self.model, self.flags, self.stack = model, flags, stack
        self.restart()

    def begin_round(self, fresh):
        if "ngram-mod" in self.flags:  # Only a restart empties its pool of drafts.
            self.restart()

    def restart(self):
        from langchain_openai import ChatOpenAI

        self.stack.close()
        url = self.stack.enter_context(llama_server.running(self.model, self.flags))
        options = {"api_key": "none", "model": "local", "temperature": 0, "max_retries": 0}
        self.chat = ChatOpenAI(base_url=url, **options)


class Ollama(Side):
    def __init__(self, chat, options):
        self.chat, self.options = chat, options

    def call_options(self, tokens, **sampling):
        # A call's `options` replace all those of the model. Unasked, it streams each token.
        return {"options": {**self.options, "num_predict": tokens, **sampling}, "stream": False}

    def extract(self, messages, schema, tokens):
        return self.chat.invoke(messages, format=schema, **self.call_options(tokens))


class Community(Side):
    def ask_all(self, conversations, tokens):
        """Its `batch` crashes, and that of Hugging Face's chat model is slower than a loop."""
        return [self.ask(messages, tokens) for messages in conversations]

    def extract(self, messages, schema, tokens):
        shape = {"type": "json_object", "schema": schema}
        return self.chat.invoke(messages, response_format=shape, max_tokens=tokens)


class HuggingFace(Community):
    def __init__(self, chat, options):
        self.chat, self.options = chat, options

    def ask(self, messages, tokens):
        options = {"max_new_tokens": tokens, **self.options}
        return self.chat.invoke(messages, pipeline_kwargs=options)


class PaddedBatch(HuggingFace):
    def ask_all(self, conversations, tokens):
        prompts = [self.chat._to_chat_prompt(messages) for messages in conversations]
        texts = self.chat.llm.batch(prompts, pipeline_kwargs={"max_new_tokens": tokens})
        return [AIMessage(text) for text in texts]


@contextmanager
def ours(model, device):
    on_cpu = {"n_gpu_layers": 0} if str(model).endswith(".gguf") else {"device_map": "cpu"}
    with load_chat_model(model, temperature=0, **(on_cpu if device == "cpu" else {})) as chat:
        yield Ours(chat)


@contextmanager
def community(model, device, has_cache=False, lookup=0):
    from langchain_community.chat_models import ChatLlamaCpp
    from llama_cpp import LlamaRAMCache
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    cores = performance_cores()
    drafts = LlamaPromptLookupDecoding(3, lookup) if lookup else None
    chat = ChatLlamaCpp(
        model_path=str(model), n_ctx=4096, n_batch=512, n_threads=cores, temperature=0,
        repeat_penalty=1.0, n_gpu_layers=0 if device == "cpu" else -1, verbose=False,
        # Its own defaults would replace the model's RoPE settings.
        rope_freq_base=0, rope_freq_scale=0, logits_all=bool(lookup),
        model_kwargs={"flash_attn": True, "n_threads_batch": cores, "draft_model": drafts},
    )  # fmt: skip
    if has_cache:
        chat.client.set_cache(LlamaRAMCache())
    yield Community(chat)


@contextmanager
def server(model, device, flags, context=8192):
    common = ["-c", str(context), "-fa", "on", "-t", str(performance_cores())]
    layers = ["-ngl", "0" if device == "cpu" else "999"]
    with ExitStack() as stack:
        yield LlamaServer(model, [*common, *layers, *flags], stack)


@contextmanager
def ollama(model, device, slots=1, new_engine=False, multiuser_cache=False):
    from langchain_ollama import ChatOllama

    variables = {
        "OLLAMA_NUM_PARALLEL": str(slots),
        "OLLAMA_NEW_ENGINE": str(int(new_engine)),
        # Without it, a request overwrites the slot that shares even one token with it.
        # It needs the new engine: the default one crashes when it copies a prefix.
        "OLLAMA_MULTIUSER_CACHE": str(int(multiuser_cache)),
    }
    options = {"temperature": 0, "repeat_penalty": 1.0, "num_thread": performance_cores()}
    options |= {"num_ctx": 2048} | ({"num_gpu": 0} if device == "cpu" else {})
    with ollama_server.running(model, variables) as url:
        client = {"trust_env": False}
        chat = ChatOllama(model=ollama_server.MODEL, base_url=url, client_kwargs=client)
        yield Ollama(chat, options)


@contextmanager
def hugging_face(model, device, batch_size=1, lookup=0):
    from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

    llm = HuggingFacePipeline.from_model_id(
        str(model),
        "text-generation",
        batch_size=batch_size,
        device_map="cpu" if device == "cpu" else "auto",
        model_kwargs={"dtype": "float32" if device == "cpu" or not find_gpu() else "auto"},
        pipeline_kwargs={"do_sample": False, "return_full_text": False},
    )
    llm.pipeline.tokenizer.padding_side = "left"
    options = {"prompt_lookup_num_tokens": lookup} if lookup else {}
    yield (PaddedBatch if batch_size > 1 else HuggingFace)(ChatHuggingFace(llm=llm), options)


@dataclass(frozen=True, eq=False)
class Setting:
    peer: str
    name: str
    side: Callable
    workloads: Collection[str]
    """Those on which it may be the peer's fastest."""


_ONE_AT_A_TIME = ["single", "shared prefix", "structured", "tool calls"]
# The closest peer comes first, so that it runs right before or after us.
ON_LLAMA_CPP = [
    *(
        Setting("llama-server", name, partial(server, flags=SERVER_FLAGS[name]), workloads)
        for name, workloads in [
            ("1 slot", [*_ONE_AT_A_TIME, "agents"]),
            ("16 slots", ["batch", "sampled batch"]),
            ("16 caches", ["batch", "sampled batch"]),
            ("drafts of 3", ["single", "structured", "rewrite", "tool calls"]),
            ("drafts of 8", ["rewrite"]),
            ("pooled drafts", ["shared prefix", "agents", "structured", "tool calls"]),
        ]
    ),
    *(
        Setting("Ollama", name, partial(ollama, **options), workloads)
        for name, options, workloads in [
            ("1 slot", {}, [*_ONE_AT_A_TIME, "rewrite"]),
            ("16 slots", {"slots": 16}, ["batch"]),
            ("16 slots, new engine", {"slots": 16, "new_engine": True}, ["batch"]),
            (
                "4 slots, new engine, multi-user cache",
                {"slots": 4, "new_engine": True, "multiuser_cache": True},
                ["single", "agents", "structured"],
            ),
        ]
    ),
    *(
        Setting("langchain-community", name, partial(community, **options), workloads)
        for name, options, workloads in [
            ("plain", {}, GENERAL.keys() - {"agents", "rewrite"}),
            ("RAM cache", {"has_cache": True}, ["agents"]),
            ("lookup of 2", {"lookup": 2}, ["rewrite"]),
            ("lookup of 10", {"lookup": 10}, ["rewrite"]),
        ]
    ),
]
# It cannot enforce a schema, so `structured` is missing.
ON_TRANSFORMERS = [
    Setting("langchain-huggingface", name, partial(hugging_face, **options), workloads)
    for name, options, workloads in [
        ("a loop", {}, ["single", "shared prefix", "agents", "rewrite"]),
        ("a padded batch", {"batch_size": 16}, ["batch", "shared prefix"]),
        ("lookup of 10", {"lookup": 10}, ["rewrite"]),
    ]
]
PEERS = list(dict.fromkeys(setting.peer for setting in ON_LLAMA_CPP + ON_TRANSFORMERS))
