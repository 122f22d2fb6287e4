"""A stand-in for an engine, under the real scheduler, for testing this package's own logic."""

import re
from collections import deque
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from langchain_localllm._chat.syntax import MARKER
from langchain_localllm._models.base import LocalModel
from langchain_localllm._models.chat import LocalChatModel
from langchain_localllm._models.llm import LocalLLM
from langchain_localllm._runtime.constraint import GrammarCompiler
from langchain_localllm._runtime.loaded import LoadedModel, ModelFacts
from langchain_localllm._runtime.runner import CacheFullError, Limits, Runner
from langchain_localllm._runtime.sampler import NumpySampler
from langchain_localllm._runtime.scheduler import Scheduler
from langchain_localllm._runtime.sharing import Lease
from langchain_localllm._runtime.vocabulary import Vocabulary, any_of

BOS, EOS = "<s>", "</s>"
LIMITS = Limits(max_running=4, slots=8, step_tokens=512, shared_step_tokens=64, idle_bytes=10**6)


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


class GreedySampler(NumpySampler):
    def _draw(self, logits):
        return int(logits.argmax())


class ChecksumRunner(Runner):
    """Its next token depends on all that a slot holds, so any mistake in a cache shows."""

    def __init__(self, limits=LIMITS, *, capacity=10**9, can_rewind=True, vocabulary_size=258):
        self.limits = limits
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

    def forward(self, feeds):
        if self.failures:
            raise self.failures.popleft()
        if sum(map(len, self.slots.values())) + sum(len(f.tokens) for f in feeds) > self.capacity:
            raise CacheFullError
        self.steps.append(list(feeds))
        rows = []
        for feed in feeds:
            held = self.slots.setdefault(feed.slot, [])
            assert len(held) == feed.position and 0 <= feed.slot < self.limits.slots
            lora = feed.request.lora
            assert not held or self.loras[feed.slot] == lora
            held += feed.tokens
            self.loras[feed.slot] = lora
            ends = range(len(held) - feed.rows + 1, len(held) + 1)
            rows.append([self.logits(held[:end]) for end in ends])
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

    def load_lora(self, lora):
        pass

    def release(self, slot):
        self.slots.pop(slot, None)

    def size_of(self, slot):
        return len(self.slots[slot])

    def sampler(self, request):
        return GreedySampler(request)

    def close(self):
        self.closed = True

    @property
    def tokens_run(self):
        return sum(len(feed.tokens) for step in self.steps for feed in step)


class _ScriptSampler(GreedySampler):
    """Wants to write a text, in the longest tokens that the grammar lets it."""

    def __init__(self, request, text, script):
        super().__init__(request)
        self._left, self._script = text.encode(), script

    def choose(self, logits, allowed, banned):
        logits[:] = 0
        for length in range(1, min(len(self._left), 48) + 1):
            logits[self._script.by_piece.get(self._left[:length], [])] = 2 + length
        if not self._left:
            logits[list(self._script.vocabulary.end_ids)] = 1
        return super().choose(logits, allowed, banned)

    def accept(self, token):
        super().accept(token)
        self._left = self._left.removeprefix(self._script.vocabulary.pieces[token])


class Script(ChecksumRunner):
    """A model that tries to write the given replies in turn, and then the last one again."""

    def __init__(self, replies, vocabulary):
        super().__init__(vocabulary_size=len(vocabulary.pieces))
        self.replies = deque(replies)
        self.vocabulary = vocabulary
        self.prompts = []
        self.by_piece = {}
        for token, piece in enumerate(vocabulary.pieces):
            self.by_piece.setdefault(piece, []).append(token)

    @property
    def last_prompt(self):
        return b"".join(self.vocabulary.pieces[t] for t in self.prompts[-1]).decode()

    def sampler(self, request):
        self.prompts.append(list(request.prompt))
        reply = self.replies.popleft() if len(self.replies) > 1 else self.replies[0]
        return _ScriptSampler(request, reply, self)

    def load(self):
        facts = ModelFacts(
            self.vocabulary, GrammarCompiler(self.vocabulary), 32768, "raise `n_ctx`", 4, {}, {}
        )
        return LoadedModel(Scheduler(self, self.vocabulary), facts)


class _Scripted(LocalModel):
    provider: ClassVar[str] = "scripted"
    script: Any = Field(exclude=True)

    def _check_engine(self):
        pass

    def _acquire(self):
        return Lease(self.script, self.script.load)


class ScriptedChat(_Scripted, LocalChatModel):
    pass


class ScriptedLLM(_Scripted, LocalLLM):
    pass


def scripted_chat(template, *replies, vocabulary=None, are_controls=True, **options):
    markers = markers_in("\n".join([template, *replies]))
    vocabulary = vocabulary or ByteVocabulary(markers, are_controls=are_controls)
    options = {"model": "scripted", "max_tokens": 2000, "chat_template": template, **options}
    return ScriptedChat(script=Script(replies, vocabulary), **options)


def scripted_llm(*replies, vocabulary=None, **options):
    script = Script(replies, vocabulary or ByteVocabulary())
    return ScriptedLLM(model="scripted", script=script, **options)
