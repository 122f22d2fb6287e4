"""Ends a stream of text at a stop string without ever showing part of one."""

from collections.abc import Sequence

from ..request import ReasoningSpan, StopConditions


class StopStrings:
    """Finds the first stop string in a stream, and holds back text that may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def feed(self, text: str) -> str:
        """Return the text that is now known not to belong to a stop string."""
        text = self._held + text
        # The stop that is completed first wins, so the way tokens split the text does not matter.
        hits = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            self.found, self._held = True, ""
            return text[: min(hits)[1]]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Return where the longest suffix of `text` that is a prefix of `stop` begins."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class ReplyStops:
    """Applies the caller's stops to the answer only, unless they hold the reasoning's closer."""

    def __init__(self, stopping: StopConditions, reasoning: ReasoningSpan | None) -> None:
        closer = reasoning and reasoning.closer
        early = [stop for stop in stopping.strings if not closer or closer in stop]
        self._anywhere = StopStrings([*early, *stopping.turn_ends])
        late = [stop for stop in stopping.strings if stop not in early]
        self._in_answer = StopStrings(late)
        self._opener, self._closer = (reasoning.opener, reasoning.closer) if reasoning else ("", "")
        self._state = "answer" if not late else "opening" if self._opener else "reasoning"
        self._recent = ""

    @property
    def found(self) -> bool:
        return self._anywhere.found or self._in_answer.found

    def feed(self, text: str) -> str:
        passed = self._past_reasoning(self._anywhere.feed(text))
        return passed + self._flush_answer() if self._anywhere.found else passed

    def flush(self) -> str:
        return self._past_reasoning(self._anywhere.flush()) + self._flush_answer()

    def _flush_answer(self) -> str:
        undecided = self._recent if self._state == "opening" else ""
        return self._in_answer.feed(undecided) + self._in_answer.flush()

    def _past_reasoning(self, text: str) -> str:
        """Pass reasoning through unchecked, and check the answer for stops."""
        passed = ""
        if self._state == "opening":
            self._recent += text
            if self._opener.startswith(start := self._recent.lstrip()):
                return ""
            self._state = "reasoning" if start.startswith(self._opener) else "answer"
            text, self._recent = self._recent, ""
        if self._state == "reasoning":
            at = (self._recent + text).find(self._closer)
            if at < 0:
                self._recent = (self._recent + text)[-len(self._closer) :]
                return text
            end = at + len(self._closer) - len(self._recent)
            passed, text, self._state = text[:end], text[end:], "gap"
        if self._state == "gap":  # The blank line after reasoning is no part of the answer.
            answer = text.lstrip()
            passed, text = passed + text[: len(text) - len(answer)], answer
            self._state = "answer" if answer else "gap"
        return passed + self._in_answer.feed(text)
