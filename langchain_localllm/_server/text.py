"""Text completions."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Literal, overload

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.outputs import LLMResult

from langchain_localllm._common import public
from langchain_localllm._langchain.llm import LocalLLM
from langchain_localllm._session.completion import TokenPrompt, infill_prompt
from langchain_localllm._session.options import TextOptions

from .shapes import Completion, Json, finish_reason, usage_of

_KIND = "text_completion"


@overload
def create_completion(
    llm: LocalLLM, /, *, stream: Literal[True], **request: Any
) -> Iterator[Json]: ...
@overload
def create_completion(
    llm: LocalLLM, /, *, stream: Literal[False] | None = None, **request: Any
) -> Json: ...
@public
def create_completion(llm: LocalLLM, /, **request: Any) -> Json | Iterator[Json]:
    """Answer a request in the shape of OpenAI's `completions.create`.

    Args:
        llm: Any LLM of this package. The request's `model` only labels the response.
        request: OpenAI's fields, and our own sampling options.

    Returns:
        A `text_completion` dict, or with `stream=True` an iterator of them.
    """
    return TextCompletion(llm, request).complete()


class TextCompletion(Completion):
    def __init__(self, llm: LocalLLM, request: Json) -> None:
        self._llm, self._prompts = llm, _prompts(llm, request.pop("prompt", None))
        super().__init__(llm, request, TextOptions.model_fields)
        lease = llm._lease()
        if request.get("suffix") and not infill_prompt(lease.info.vocabulary, "", ""):
            raise ModelInvalidRequestError(
                "This model has no tokens to fill a gap. Leave out `suffix`."
            )
        self._n = 1
        self._usages: dict[int, Any] = {}

    def generate(self, *, is_async: bool) -> Any:
        generate = self._llm.agenerate if is_async else self._llm.generate
        return generate(self._prompts, **self.options)

    def response(self, result: LLMResult) -> Json:
        flat = [
            (prompt, generation.text, generation.generation_info or {})
            for prompt, own in zip(self._prompts, result.generations, strict=True)
            for generation in own
        ]
        choices = [_choice(index, *generation) for index, generation in enumerate(flat)]
        usage = usage_of([info["usage_metadata"] for *_, info in flat], len(result.generations[0]))
        return self.shape(_KIND, choices, usage=usage)

    def streams(self, *, is_async: bool) -> list[Any]:
        # The public `stream` gives only text, without the finish reason and the usage.
        stream = self._llm._astream if is_async else self._llm._stream
        each = self.for_each_choice(self._llm._options(TextOptions, self.options))
        self._n = len(each)
        return [stream(prompt, **options) for prompt in self._prompts for options in each]

    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]:
        if info := piece.generation_info or {}:
            self._usages[index] = info["usage_metadata"]
        yield self.shape(_KIND, [_choice(index, self._prompts[index // self._n], piece.text, info)])

    def usage_chunk(self) -> Json:
        usages = [self._usages[index] for index in sorted(self._usages)]
        return self.shape(_KIND, [], usage=usage_of(usages, self._n))


def _prompts(llm: LocalLLM, prompt: Any) -> list[str]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(t, int) for t in value)

    given = prompt if isinstance(prompt, list) and not is_ids(prompt) else [prompt]
    if not given or not all(isinstance(one, str) or is_ids(one) for one in given):
        raise ModelInvalidRequestError("`prompt` takes a text or token ids, or a list of those.")
    return [one if isinstance(one, str) else _from_ids(llm, one) for one in given]


def _from_ids(llm: LocalLLM, ids: list[int]) -> TokenPrompt:
    prompt = TokenPrompt(llm.detokenize(ids))
    prompt.ids = ids
    return prompt


def _choice(index: int, prompt: str, text: str, info: Mapping[str, Any]) -> Json:
    reason = finish_reason(info["finish_reason"]) if info else None
    return {
        "index": index,
        "text": text,
        "finish_reason": reason,
        "logprobs": _logprobs(prompt, info),
    }


def _logprobs(prompt: str, info: Mapping[str, Any]) -> Json | None:
    if "logprobs" not in info:
        return None
    entries = info["logprobs"]["content"]
    tokens = [entry["token"] for entry in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{o["token"]: o["logprob"] for o in e["top_logprobs"]} for e in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=len(prompt)))[:-1],
    }
