"""Ours on its defaults, and each peer at its best settings, behind one interface."""

from contextlib import contextmanager

from benchmarks import llama_server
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

    def ask_all(self, conversations, tokens):
        return self.chat.batch(conversations, {"max_concurrency": 16}, max_tokens=tokens)

    def extract(self, messages, schema, tokens):
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return self.chat.invoke(messages, response_format=shape, max_tokens=tokens)


class Community(Side):
    def ask_all(self, conversations, tokens):
        """Its `batch` crashes, and Hugging Face's is slower than a loop."""
        return [self.ask(messages, tokens) for messages in conversations]

    def extract(self, messages, schema, tokens):
        shape = {"type": "json_object", "schema": schema}
        return self.chat.invoke(messages, response_format=shape, max_tokens=tokens)


class HuggingFace(Community):
    def ask(self, messages, tokens):
        return self.chat.invoke(messages, pipeline_kwargs={"max_new_tokens": tokens})


@contextmanager
def ours(model, device):
    on_cpu = {"n_gpu_layers": 0} if str(model).endswith(".gguf") else {"device_map": "cpu"}
    with load_chat_model(model, temperature=0, **(on_cpu if device == "cpu" else {})) as chat:
        yield Side(chat)


@contextmanager
def community(model, device):
    from langchain_community.chat_models import ChatLlamaCpp

    cores = performance_cores()
    yield Community(
        ChatLlamaCpp(
            model_path=str(model), n_ctx=4096, n_batch=512, n_threads=cores, temperature=0,
            repeat_penalty=1.0, n_gpu_layers=0 if device == "cpu" else -1, verbose=False,
            # Its own defaults would replace the model's RoPE settings.
            rope_freq_base=0, rope_freq_scale=0,
            model_kwargs={"flash_attn": True, "n_threads_batch": cores},
        )
    )  # fmt: skip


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
def hugging_face(model, device):
    from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

    llm = HuggingFacePipeline.from_model_id(
        str(model),
        "text-generation",
        device_map="cpu" if device == "cpu" else "auto",
        model_kwargs={"dtype": "float32" if device == "cpu" or not find_gpu() else "auto"},
        pipeline_kwargs={"do_sample": False, "return_full_text": False},
    )
    yield HuggingFace(ChatHuggingFace(llm=llm))
