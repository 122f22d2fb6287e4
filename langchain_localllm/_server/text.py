"""Text completions."""

from collections.abc import Generator, Iterator, Mapping
from itertools import accumulate
from typing import Any, Literal, overload

from langchain_core.exceptions import ModelInvalidRequestError

from langchain_localllm._common import public
from langchain_localllm._langchain.llm import LocalLLM
from langchain_localllm._session.completion import infill_prompt
from langchain_localllm._session.options import TextOptions

from .shapes import Call, Json, finish_reason, in_turns, started, usage_of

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
    prompts = _prompts(llm, request.pop("prompt", None))
    call = Call(llm, request, TextOptions.model_fields)
    if request.get("suffix") and not infill_prompt(llm._lease().info.vocabulary, "", ""):
        raise ModelInvalidRequestError(
            "This model has no tokens to fill a gap. Leave out `suffix`."
        )
    if call.is_streamed:
        return started(_chunks(llm, prompts, call))
    by_prompt = llm.generate(prompts, **call.options).generations
    flat = [
        (p, g.text, g.generation_info or {})
        for p, own in zip(prompts, by_prompt, strict=True)
        for g in own
    ]
    choices = [_choice(index, *generation) for index, generation in enumerate(flat)]
    usage = usage_of([info["usage_metadata"] for *_, info in flat], len(by_prompt[0]))
    return call.shape(_KIND, choices, usage=usage)


def _prompts(llm: LocalLLM, prompt: Any) -> list[str]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(t, int) for t in value)

    given = prompt if isinstance(prompt, list) and not is_ids(prompt) else [prompt]
    if not given or not all(isinstance(one, str) or is_ids(one) for one in given):
        raise ModelInvalidRequestError("`prompt` takes a text or token ids, or a list of those.")
    return [one if isinstance(one, str) else llm.detokenize(one) for one in given]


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


def _chunks(llm: LocalLLM, prompts: list[str], call: Call) -> Generator[Json, None, None]:
    each = call.for_each_choice(llm._options(TextOptions, call.options))
    # The public `stream` gives only text, without the finish reason and the usage.
    streams = [llm._stream(prompt, **options) for prompt in prompts for options in each]
    usages = {}
    for index, chunk in in_turns(streams):
        info = chunk.generation_info or {}
        if info:
            usages[index] = info["usage_metadata"]
        yield call.shape(_KIND, [_choice(index, prompts[index // len(each)], chunk.text, info)])
    if call.wants_usage:
        yield call.shape(_KIND, [], usage=usage_of([usages[i] for i in sorted(usages)], len(each)))
