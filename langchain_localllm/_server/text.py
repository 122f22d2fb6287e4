"""Text completions in OpenAI's shape."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, Literal, overload

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.outputs import Generation, LLMResult

from langchain_localllm._common import public
from langchain_localllm._langchain.base import session_of
from langchain_localllm._langchain.llm import LocalLLM
from langchain_localllm._runtime.vocabulary import Vocabulary
from langchain_localllm._session.completion import TokenPrompt, infill_prompt
from langchain_localllm._session.language_models import TextSession
from langchain_localllm._session.options import TextOptions
from langchain_localllm._session.requests import top_logprob_count

from .shapes import Completion, Json, count_generations, finish_reason
from .text_logprobs import text_logprobs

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
    completion = TextCompletion(request.get("model") or str(llm.model), request)
    completion.prepare(session_of(llm))
    return completion.complete(llm)


class TextCompletion(Completion):
    def __init__(self, model_name: str, request: Json) -> None:
        self._given = prompts_in(request.pop("prompt", None))
        super().__init__(model_name, request, TextOptions.model_fields)

    def prepare(self, session: TextSession) -> None:
        """Check the request against its model, before it is run. This may block."""
        model = session.lease()
        vocabulary = model.info.vocabulary
        self._prompts = [p if isinstance(p, str) else _from_ids(vocabulary, p) for p in self._given]
        if self.options.get("suffix") and not infill_prompt(vocabulary, "", ""):
            raise ModelInvalidRequestError(
                "This model has no tokens to fill a gap. Leave out `suffix`."
            )
        # A request must generate a token, so with max_tokens=0 we generate one and drop it.
        self._writes_nothing = self.options.get("max_tokens") == 0
        if self._writes_nothing:
            self.options["max_tokens"] = 1
        options = session.call_options(TextOptions, self.options)
        self._echoes = bool(options.echo)
        if self._echoes and (count := top_logprob_count(options)) is not None:
            if options.suffix:
                raise ModelInvalidRequestError(
                    "`echo` with `logprobs` scores the prompt, which a `suffix` would change. "
                    "Leave one of them out."
                )
            self.options["prompt_logprobs"] = count
        self._bos_token = vocabulary.bos_token
        self._history_length = len(session.history or ())
        self._n = options.n or 1
        count_generations(dict(options), len(self._prompts))  # The model has defaults of its own.
        self._texts: dict[int, str] = defaultdict(str)

    def generate(self, model: LocalLLM) -> Sequence[Generation]:
        return _flatten(model.generate(self._prompts, **self.options))

    async def agenerate(self, session: TextSession, manager: Any) -> Sequence[Generation]:
        managers = [manager] * len(self._prompts)
        return _flatten(await session.agenerate(self._prompts, self.options, managers))

    def streams(self, model: LocalLLM) -> list[Any]:
        # The public `stream` gives only text, without the finish reason and the usage.
        session = session_of(model)
        return [session.stream(*call) for call in self._calls(session)]

    def astreams(self, session: TextSession, manager: Any) -> list[Any]:
        return [session.astream(*call, manager) for call in self._calls(session)]

    def response(self, generations: Sequence[Any]) -> Json:
        choices = [self._choice(index, generation) for index, generation in enumerate(generations)]
        return self.shape(_KIND, choices, usage=self.usage())

    def chunks_of(self, index: int, piece: Any) -> Iterator[Json]:
        if piece.generation_info or not self._writes_nothing:
            yield self.shape(_KIND, [self._choice(index, piece)])

    def last_chunks(self) -> Iterator[Json]:
        if self.wants_usage:
            yield self.shape(_KIND, [], usage=self.usage())

    def _calls(self, session: TextSession) -> Iterator[tuple[str, Json]]:
        """Yield the prompt and the options of each choice."""
        each = self.options_per_choice(session.call_options(TextOptions, self.options))
        return product(self._prompts, each)

    def _choice(self, index: int, piece: Generation) -> Json:
        """Return the choice of a generation or a chunk. Only the last chunk has `logprobs`."""
        prompt, text, info = self._prompts[index // self._n], piece.text, piece.generation_info
        if info and self._writes_nothing:
            text, info = str(prompt) if self._echoes else "", _without_reply(info)
        self._texts[index] += text
        choice = {"index": index, "text": text, "finish_reason": None, "logprobs": None}
        if not info:
            return choice
        self._usages[index] = info["usage_metadata"]
        logprobs = self._logprobs(prompt, self._texts[index], info) if "logprobs" in info else None
        return choice | {
            "finish_reason": finish_reason(info["finish_reason"]),
            "logprobs": logprobs,
        }

    def _logprobs(self, prompt: str, text: str, info: Mapping[str, Any]) -> Json:
        written = info["logprobs"]["content"]
        if not self._echoes:
            return text_logprobs(prompt, [], text, written)
        # Only the tokens of the echoed text: not those of earlier calls, nor a BOS that we added.
        read = info["prompt_logprobs"]["content"][self._history_length :]
        if read and read[0]["token"] == self._bos_token and not prompt.startswith(self._bos_token):
            read = read[1:]
        return text_logprobs(prompt, read, text[len(prompt) :], written)


def _without_reply(info: Mapping[str, Any]) -> Json:
    """Return a generation's info as if it had generated no token."""
    usage = info["usage_metadata"]
    return {
        **info,
        **({"logprobs": {"content": []}} if "logprobs" in info else {}),
        "finish_reason": "length",
        "usage_metadata": {**usage, "output_tokens": 0, "total_tokens": usage["input_tokens"]},
    }


def prompts_in(prompt: Any) -> list[str | list[int]]:
    """Return the texts and the lists of token ids in a request's `prompt`."""

    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(t, int) for t in value)

    given = prompt if isinstance(prompt, list) and not is_ids(prompt) else [prompt]
    if not given or not all(isinstance(one, str) or is_ids(one) for one in given):
        raise ModelInvalidRequestError("`prompt` takes a text or token ids, or a list of those.")
    return given


def _from_ids(vocabulary: Vocabulary, ids: list[int]) -> TokenPrompt:
    prompt = TokenPrompt(vocabulary.decode(ids))
    prompt.ids = ids
    return prompt


def _flatten(result: LLMResult) -> list[Generation]:
    return [generation for own in result.generations for generation in own]
