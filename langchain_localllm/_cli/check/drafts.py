"""The check of whether a `draft_model` makes replies faster."""

import time

from langchain_core.messages import HumanMessage

from langchain_localllm._session.language_models import ChatSession

from .results import Result

# They ask for new text, since copies of earlier text are drafted without a draft model too.
_QUESTIONS = (
    "Explain how a sailing boat moves upwind.",
    "Write a Python function to parse a date.",
)
_TIMED = {"temperature": 0, "n": 1, "max_tokens": 64, "ignore_eos": True}
_LEAST_GAIN = 1.05  # A smaller one is within the noise, and not worth the memory.


def measure_drafts(session: ChatSession) -> Result:
    """Time replies with and without drafts. A draft model that does not pay is no failure."""
    tokens, seconds = {True: 0, False: 0}, {True: 0.0, False: 0.0}
    for number, question in enumerate(_QUESTIONS):
        for speculate in (True, False) if number % 2 else (False, True):
            # This caches the prompt, so that nearly all of the time goes to the reply.
            session.generate([HumanMessage(question)], _TIMED | {"max_tokens": 1})
            started = time.perf_counter()
            reply = session.generate([HumanMessage(question)], _TIMED | {"speculate": speculate})
            seconds[speculate] += time.perf_counter() - started
            tokens[speculate] += reply.generations[0].message.usage_metadata["output_tokens"]
    drafted, plain = (tokens[speculate] / seconds[speculate] for speculate in (True, False))
    speeds = f"{drafted:,.1f} reply tokens a second with drafts and {plain:,.1f} without"
    if drafted >= _LEAST_GAIN * plain:
        return Result("ok", f"{speeds}: keep `draft_model`")
    return Result("ok", f"{speeds}: it does not pay, so leave `draft_model` unset")
