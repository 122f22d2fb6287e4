"""One call of an LLM class: from raw prompts to requests, and from their deltas to text."""

from collections.abc import Sequence
from typing import Any

from langchain_core.outputs import Generation, GenerationChunk, LLMResult

from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Delta, Lora, Request
from langchain_localllm._runtime.vocabulary import Vocabulary

from .options import TextOptions
from .requests import build_request, constrained_answer
from .runs import RequestOutput, Run
from .streams import LeasedModel

_INFILL_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)


def infill_prompt(vocabulary: Vocabulary, prefix: str, suffix: str) -> str | None:
    """Return a fill-in-the-middle prompt, or None if the model has no tokens for one."""
    for opening, gap, closing in _INFILL_MARKERS:
        if vocabulary.added.keys() >= {opening, gap, closing}:
            return f"{opening}{prefix}{gap}{suffix}{closing}"
    return None


class TokenPrompt(str):
    """A prompt that was given as ids. LangChain sees its text, and the model the ids."""

    ids: list[int]


class _Completion(RequestOutput[GenerationChunk]):
    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        model_name: str,
        echo_and_suffix: tuple[str, str],
        history: list[int] | None,
    ) -> None:
        super().__init__(request, vocabulary)
        self._model_name, self._history = model_name, history
        self._unsent, self._suffix = echo_and_suffix
        self._texts: list[str] = []
        self._generated = 0

    def chunks_of(self, delta: Delta) -> list[GenerationChunk]:
        texts = [text for text in (self._unsent, delta.text, delta.finish and self._suffix) if text]
        self._unsent = ""
        self._texts += texts
        self._generated += len(delta.text)
        chunks = [GenerationChunk(text=text) for text in texts]
        if delta.finish and self._history is not None:
            reply = [c.token for c in self.choices if c.token not in self.request.stopping.tokens]
            self._history[:] = self.request.prompt.tokens + reply
        if delta.finish:
            last = chunks.pop().text if chunks else ""
            chunks.append(GenerationChunk(text=last, generation_info=self._info()))
        return chunks

    def generation(self) -> Generation:
        return Generation(text="".join(self._texts), generation_info=self._info())

    def _shown(self) -> range:
        return range(self._generated)

    def _info(self) -> dict[str, Any]:
        return {
            "finish_reason": self.last.finish,
            "model_name": self._model_name,
            "usage_metadata": self.usage(),
            **self.report(),
        }


class TextRun(Run[GenerationChunk]):
    def __init__(
        self,
        lease: LeasedModel,
        prompts: Sequence[str],
        options: TextOptions,
        lora: Lora | None,
        model_name: str,
        history: list[int] | None,
    ) -> None:
        """Prepare requests. Each prompt continues `history`, if given, which its reply extends."""
        vocabulary, answer = lease.info.vocabulary, constrained_answer(options)
        grammar, suffix = answer.source if answer else None, options.suffix or ""
        self._model_name = model_name
        self._completions: list[_Completion] = []
        for prompt in prompts:
            infill = infill_prompt(vocabulary, prompt, suffix) if suffix else None
            text = infill or prompt
            vocabulary.check_may_fit(text, lease.info.context_length, lease.info.context_advice)
            if isinstance(text, TokenPrompt):
                ids = [*(history or ()), *text.ids]
            elif history:
                ids = history + vocabulary.encode_inside(text)
            else:
                ids = vocabulary.encode_prompt(text)
            echo_and_suffix = prompt if options.echo else "", "" if infill else suffix
            request = build_request(Prompt(ids), options, lease.info, lora, grammar)
            self._completions += [
                _Completion(copy, vocabulary, model_name, echo_and_suffix, history)
                for copy in request.copies(options.n or 1)
            ]
        super().__init__(lease, self._completions, options)

    def result(self) -> LLMResult:
        flat = [completion.generation() for completion in self._completions]
        by_prompt = [flat[at : at + self._n] for at in range(0, len(flat), self._n)]
        return LLMResult(generations=by_prompt, llm_output=self._llm_output(self._model_name))
