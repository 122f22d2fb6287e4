"""32 clients on four models, in memory that holds two: make soak"""

import json
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from langchain_localllm import LlamaCpp, create_completion
from langchain_localllm._langchain.base import session_of
from tests.support.processes import until
from tests.support.serving import CHAT, events, metric, sent, serve_command, write_config
from tests.support.tiny import tiny_gguf

CLIENTS, REQUESTS = 32, 1200
NAMES = ("llama", "qwen3_moe", "exaone4", "phi3")
OPTIONS = {"n_ctx": 1024, "max_batch_size": 8, "temperature": 0, "ignore_eos": True}
ROUNDING = 0.05  # Of a log-probability, between a batch and a request alone.
TEXT = "/v1/completions"
KINDS = {"text": 25, "stream": 20, "chat": 15, "response": 10, "leave": 12, "stall": 3, "bad": 15}
BAD = [
    {"prompt": "word " * 3000},
    {"prompt": "A" * 100_000},
    {"prompt": ["a"] * 10_000, "n": 1024},
    {"prompt": [10**9]},
    {"prompt": "a", "regex": "("},
    {"prompt": "a", "temperature": "hot"},
    {"prompt": "a", "lora": "own.gguf"},
    {"prompt": None},
]


class Clients:
    def __init__(self, client):
        self.client, self.texts = client, defaultdict(list)
        self.answered, self.waits, self.lock = Counter(), Counter(), threading.Lock()

    def call(self, number):
        rng = random.Random(number)
        [kind] = rng.choices(list(KINDS), list(KINDS.values()))
        # One model is wanted far more than the others, which must still get their turn.
        [name] = rng.choices(NAMES, (10, 4, 2, 1))
        before = self.answered.total()
        getattr(self, kind)(name, f"Order {number} of {rng.random()}", rng)
        with self.lock:
            self.waits[name] = max(self.waits[name], self.answered.total() - before)
            self.answered[name] += 1
        return kind

    def post(self, path, name, **fields):
        reply = self.client.post(path, json={"model": name, **fields}).raise_for_status().json()
        assert reply["model"] == name
        return reply

    def text(self, name, marker, rng):
        [choice] = self.post(TEXT, name, prompt=marker, max_tokens=5, logprobs=0)["choices"]
        self.texts[name].append((marker, choice["logprobs"]))

    def stream(self, name, marker, rng):
        request = {"model": name, "prompt": marker, "max_tokens": 5, "logprobs": 0, "stream": True}
        self.texts[name].append(
            (marker, events(self.client.post(TEXT, json=request))[-1]["choices"][0]["logprobs"])
        )

    def chat(self, name, marker, rng):
        # Random weights cannot copy, so the request's own grammar does.
        fields = {"choices": [marker], "return_prompt": True, "ignore_eos": False}
        messages = [{"role": "user", "content": marker}]
        [choice] = self.post(CHAT, name, messages=messages, **fields)["choices"]
        assert choice["message"]["content"] == marker and marker in choice["prompt"]

    def response(self, name, marker, rng):
        text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": marker}}}
        [item] = self.post("/v1/responses", name, input="Go.", text=text, ignore_eos=False)[
            "output"
        ]
        assert json.loads(item["content"][0]["text"]) == marker

    def leave(self, name, marker, rng):
        request = {"model": name, "prompt": marker, "stream": rng.random() < 0.7}
        with sent(self.client.base_url, request, TEXT) as connection:
            if request["stream"] and rng.random() < 0.7:  # In mid-reply, and else as it waits.
                next(line for line in connection.makefile("rb") if line.startswith(b"data: "))
            else:
                time.sleep(rng.random() / 2)

    def stall(self, name, marker, rng):
        with sent(self.client.base_url, {"model": name, "prompt": marker}, TEXT, missing_bytes=1):
            time.sleep(rng.random() / 2)

    def bad(self, name, marker, rng):
        response = self.client.post(TEXT, json={"model": name, **rng.choice(BAD)})
        assert response.status_code == 400, response.text


def check_alone(llm, prompt, served):
    """Assert that a reply is what its model writes alone. Return False if a tie parted them."""
    [choice] = create_completion(llm, prompt=prompt, max_tokens=5, logprobs=0)["choices"]
    alone = choice["logprobs"]
    for at, token in enumerate(alone["tokens"]):
        expected = alone["token_logprobs"][at]
        assert served["token_logprobs"][at] == pytest.approx(expected, abs=ROUNDING)
        if served["tokens"][at] != token:
            return False
    assert served["tokens"] == alone["tokens"] != []
    return True


def planned_bytes(llm):
    return session_of(llm).lease().worker.size_bytes


@pytest.mark.soak
def test_four_models_in_memory_for_two(tmp_path):
    llms = {name: LlamaCpp(model=tiny_gguf(name), **OPTIONS) for name in NAMES}
    sizes = sorted(map(planned_bytes, llms.values()))
    limit = sum(sizes[-2:])
    assert limit < sum(sizes[:3])
    config = write_config(tmp_path, **{n: {"model": tiny_gguf(n), **OPTIONS} for n in NAMES})
    with (
        serve_command("--config", config, f"--max-memory={limit}B") as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=300) as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients, kinds, memory, process = Clients(client), [], [], psutil.Process(server.pid)
        for numbers in (range(REQUESTS // 4), range(REQUESTS // 4, REQUESTS)):
            kinds += pool.map(clients.call, numbers)
            until(lambda: not metric(client, "open_requests"))
            for name in NAMES * 2:  # So that both figures are of the same two models, just loaded.
                clients.post(TEXT, name, prompt="Last", max_tokens=1)
            time.sleep(1)  # Freed memory goes back to the system once a model is idle.
            assert metric(client, "memory_bytes") <= limit
            memory.append(process.memory_info().rss)
        loads = metric(client, "loads_total")
        assert (
            not metric(client, "requests_total", status="500") and "Traceback" not in server.log()
        )
    same = [check_alone(llms[n], *pair) for n in NAMES for pair in clients.texts[n]]
    print(dict(Counter(kinds)), f"{loads} loads", f"{same.count(False)} ties in {len(same)}")
    print("answered", clients.answered, "most others meanwhile", clients.waits, "memory", memory)
    assert same.count(True) > 0.9 * len(same)
    # A starved request would wait for most of the others.
    assert min(clients.answered[name] for name in NAMES) > 0
    assert max(clients.waits.values()) < 10 * CLIENTS
    assert memory[1] < 1.05 * memory[0]
