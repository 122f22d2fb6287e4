"""A stand-in for an engine, under the real scheduler, for testing this package's own logic."""

import re
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from langchain_localllm._chat.syntax import MARKER
from langchain_localllm._engines.spec import (
    SCHEDULER_OPTIONS,
    Claim,
    ContextOptions,
    EngineSpec,
    Loader,
)
from langchain_localllm._langchain.base import runs_on
from langchain_localllm._langchain.chat import LocalChatModel
from langchain_localllm._langchain.llm import LocalLLM
from langchain_localllm._runtime.loaded import LoadedModel, ModelInfo
from langchain_localllm._runtime.sampling.grammar import GrammarCompiler
from langchain_localllm._runtime.sampling.sampler import Sampler
from langchain_localllm._runtime.scheduling.runner import CacheFullError, Runner, SchedulerConfig
from langchain_localllm._runtime.scheduling.scheduler import Scheduler
from langchain_localllm._runtime.vocabulary import Vocabulary, any_of

BOS, EOS = "<s>", "</s>"
CONFIG = SchedulerConfig(
    max_running=4, slots=8, prefill_tokens=512, mixed_prefill_tokens=64, prefix_cache_bytes=10**6
)


class ByteVocabulary(Vocabulary):
    """A token for each byte, and one for each marker."""

    def __init__(self, markers=(), *, are_controls=True):
        names = list(dict.fromkeys([BOS, EOS, *markers]))
        self.added = {name: 256 + index for index, name in enumerate(names)}
        self.pieces = [bytes([byte]) for byte in range(256)] + [name.encode() for name in names]
        self.control_ids = frozenset(self.added.values() if are_controls else (256, 257))
        self.end_ids = frozenset([257])
        self.start_ids = [256]
        self.bos_token, self.eos_token = BOS, EOS
        self._split = re.compile(f"({any_of(names).pattern})").split

    def _tokenize(self, text):
        parts = self._split(text)
        return [t for p in parts for t in ([self.added[p]] if p in self.added else p.encode())]


def markers_in(text):
    """What a model trained on this markup would have tokens for."""
    found = re.findall(MARKER, text)
    return sorted({m for m in found if not re.search(r"""[{}'+=\\]|^<<|"(?!\|>)""", m)})


class GreedySampler(Sampler):
    def _draw(self, logits):
        return int(logits.argmax())


class ChecksumRunner(Runner):
    """Its next token depends on all that a slot holds, so any mistake in a cache shows."""

    def __init__(self, config=CONFIG, *, capacity=10**9, can_rewind=True, vocabulary_size=258):
        self.config = config
        self.capacity = capacity
        self.can_rewind = can_rewind
        self.vocabulary_size = vocabulary_size
        self.slots = {}
        self.loras = {}
        self.steps = []
        self.failures = deque()
        self.closed = False

    @staticmethod
    def next_token(tokens):
        return ord("a") + hash(tuple(tokens)) % 26

    def forward(self, batch):
        if self.failures:
            raise self.failures.popleft()
        if sum(map(len, self.slots.values())) + sum(len(f.tokens) for f in batch) > self.capacity:
            raise CacheFullError
        self.steps.append(list(batch))
        rows = []
        for entry in batch:
            held = self.slots.setdefault(entry.slot, [])
            assert len(held) == entry.position and 0 <= entry.slot < self.config.slots
            lora = entry.request.lora
            assert not held or self.loras[entry.slot] == lora
            held += entry.tokens
            self.loras[entry.slot] = lora
            ends = range(len(held) - entry.rows + 1, len(held) + 1)
            rows.append(
                [
                    None if at in entry.unread else self.logits(held[:end])
                    for at, end in enumerate(ends)
                ]
            )
        return rows

    def logits(self, tokens):
        row = np.zeros(self.vocabulary_size, np.float32)
        row[self.next_token(tokens)] = 1
        return row

    def can_resume(self, slot, length):
        return self.can_rewind or length == len(self.slots[slot])

    def fork(self, source, target, length):
        assert target not in self.slots and self.can_resume(source, length)
        self.slots[target] = self.slots[source][:length]
        self.loras[target] = self.loras[source]

    def rewind(self, slot, length):
        assert self.can_resume(slot, length)
        del self.slots[slot][length:]

    def release(self, slot):
        self.slots.pop(slot, None)

    def size_of(self, slot):
        return len(self.slots[slot])

    def prepare(self, request):
        return GreedySampler(request)

    def close(self):
        self.closed = True

    @property
    def tokens_run(self):
        return sum(len(entry.tokens) for step in self.steps for entry in step)


class Unsure(str):
    """A reply whose tokens are hardly likelier than any others."""

    sureness = 0.1


class Wary(str):
    """A reply whose long markers are likelier than not, but no more."""

    sureness = 0.55


class _ScriptSampler(GreedySampler):
    """Wants to write a text, in the longest tokens that the grammar lets it."""

    def __init__(self, request, text, script):
        super().__init__(request)
        self._left, self._script = text.encode(), script
        self._sureness = getattr(text, "sureness", 30)

    def choose(self, logits, matcher, banned):
        return super().choose(self._wished(logits), matcher, banned)

    def score(self, logits, token):
        return super().score(self._wished(logits), token)

    def _wished(self, logits):
        logits[:] = 0
        for length in range(1, min(len(self._left), 48) + 1):
            # Of two tokens with one spelling, it is sure of the first.
            for rank, token in enumerate(self._script.by_piece.get(self._left[:length], [])):
                logits[token] = 2 + length - 0.5 * bool(rank)
        if not self._left:
            logits[list(self._script.vocabulary.end_ids)] = 1
        logits *= self._sureness
        return logits

    def accept(self, token):
        super().accept(token)
        self._left = self._left.removeprefix(self._script.vocabulary.pieces[token])


class Script(ChecksumRunner):
    """A model that tries to write the given replies in turn, and then the last one again."""

    context_length = 32768

    def __init__(self, replies, vocabulary):
        super().__init__(replace(CONFIG, max_speculating=1), vocabulary_size=len(vocabulary.pieces))
        self.replies = deque(replies)
        self.vocabulary = vocabulary
        self.prompts = []
        self.vision = None
        self.opinion, self.opinion_prompts = Unsure(""), []
        """What it writes when the review asks for a second opinion."""
        self.by_piece = {}
        for token, piece in enumerate(vocabulary.pieces):
            self.by_piece.setdefault(piece, []).append(token)

    @property
    def last_prompt(self):
        return b"".join(self.vocabulary.pieces[t] for t in self.prompts[-1]).decode()

    def prepare(self, request):
        if "ask_general_knowledge" in (text := self.vocabulary.decode(request.prompt.tokens)):
            self.opinion_prompts.append(text)
            return _ScriptSampler(request, self.opinion, self)
        openings = request.stopping.openings
        opening = self.replies[0].encode().lstrip()
        if openings and opening and not opening.startswith(openings):
            return _ScriptSampler(request, self.replies[0], self)  # It is ended, and asked again.
        self.prompts.append(request.prompt.tokens)
        reply = self.replies.popleft() if len(self.replies) > 1 else self.replies[0]
        return _ScriptSampler(request, reply, self)

    def logits(self, tokens):
        return np.zeros(self.vocabulary_size, np.float32)

    def load(self):
        info = ModelInfo(
            self.vocabulary,
            GrammarCompiler(self.vocabulary),
            self.context_length,
            "raise `n_ctx`",
            4,
            {},
            {},
            vision=self.vision,
        )
        return LoadedModel(Scheduler(self, self.vocabulary), info)


class _Scripted(ContextOptions):
    script: Any = Field(exclude=True)


def loader(options):
    return Loader(options.script, options.script.load)


SCRIPTED = EngineSpec(
    name="scripted",
    title="A script",
    modules=(),
    claims=lambda location: Claim.NONE,
    honours=SCHEDULER_OPTIONS | {"lora", "speculate"},
    loader=f"{__name__}:loader",
)


@runs_on(SCRIPTED)
class ScriptedChat(LocalChatModel, _Scripted):
    pass


@runs_on(SCRIPTED)
class ScriptedLLM(LocalLLM, _Scripted):
    pass


def scripted_chat(template, *replies, vocabulary=None, are_controls=True, vision=None, **options):
    markers = markers_in("\n".join([template, *replies]))
    vocabulary = vocabulary or ByteVocabulary(markers, are_controls=are_controls)
    options = {"model": "scripted", "max_tokens": 2000, "chat_template": template, **options}
    script = Script(replies, vocabulary)
    script.vision = vision
    return ScriptedChat(script=script, **options)


def scripted_llm(*replies, vocabulary=None, **options):
    script = Script(replies, vocabulary or ByteVocabulary())
    return ScriptedLLM(model="scripted", script=script, **options)
