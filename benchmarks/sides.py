"""Ours on its defaults, and each peer at its best settings, behind one interface."""

from collections.abc import Callable, Collection
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from langchain_core.messages import AIMessage

from benchmarks import llama_server
from benchmarks.workloads import GENERAL, WORKLOADS
from langchain_localllm import load_chat_model
from langchain_localllm._engines.hardware import find_gpu, performance_cores

SERVER_FLAGS = {
    "1 slot": ["-np", "1"],
    "plain": [],
    "16 slots": ["-np", "16", "--kv-unified"],
    "drafts": [
        *("-np", "1", "--spec-type", "ngram-simple"),
        *("--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"),
    ],
}


class Side:
    def __init__(self, chat):
        self.chat = chat

    def ask(self, messages, tokens):
        return self.chat.invoke(messages, max_tokens=tokens)

    def ask_all(self, conversations, tokens, **sampling):
        config = {"max_concurrency": 16}
        return self.chat.batch(conversations, config, max_tokens=tokens, **sampling)

    def call(self, messages, tools, tokens):
        return self.chat.bind_tools(tools).invoke(messages, max_tokens=tokens)

    def extract(self, messages, schema, tokens):
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return self.chat.invoke(messages, response_format=shape, max_tokens=tokens)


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
        yield Side(chat)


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
def server(model, device, flags):
    from langchain_openai import ChatOpenAI

    common = ["-c", "8192", "-fa", "on", "-t", str(performance_cores())]
    with llama_server.running(
        model, [*common, "-ngl", "0" if device == "cpu" else "999", *flags]
    ) as url:
        options = {"api_key": "none", "model": "local", "temperature": 0, "max_retries": 0}
        yield Side(ChatOpenAI(base_url=url, **options))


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


@dataclass(frozen=True)
class Setting:
    peer: str
    name: str
    side: Callable
    workloads: Collection[str]
    """Those on which it may be the peer's fastest."""


ON_LLAMA_CPP = [
    Setting("langchain-community", "plain", community, GENERAL),
    Setting("langchain-community", "RAM cache", partial(community, has_cache=True), ["agents"]),
    *(
        Setting("langchain-community", f"lookup of {n}", partial(community, lookup=n), ["rewrite"])
        for n in (2, 10)
    ),
    *(
        Setting("llama-server", name, partial(server, flags=flags), WORKLOADS)
        for name, flags in SERVER_FLAGS.items()
    ),
]
ON_TRANSFORMERS = [
    Setting("langchain-huggingface", name, partial(hugging_face, **options), workloads)
    for name, options, workloads in [
        ("a loop", {}, GENERAL.keys() - {"structured"}),  # It cannot enforce a schema.
        ("a padded batch", {"batch_size": 16}, ["batch", "shared prefix"]),
        ("lookup of 10", {"lookup": 10}, ["rewrite"]),
    ]
]
