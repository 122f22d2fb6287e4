"""Fits a conversation to a template, with the fewest repairs that lose none of it."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from langchain_core.exceptions import ModelInvalidRequestError

from ..family import Family
from ..schema.tools import ToolDefinition
from ..syntax import ElementArguments
from ..turns import Call, Turn
from . import repairs, speakers
from .escaping import GLUE
from .template import RenderError, Template

Repair = Callable[[Sequence[Turn]], list[Turn]]

_PLACEHOLDER = re.compile(r"zq[0-9]+qz")
_NAME_PLACEHOLDER = re.compile(r"zn[0-9]+nz")
# Results need no repair: a result's name is its tool's, which the call already shows.
_NAME_REPAIRS: dict[tuple[str, ...], Repair] = {
    ("user", "system"): speakers.names_before_text,
    ("assistant",): speakers.names_before_replies,
}


@dataclass(frozen=True)
class _TurnShape:
    """The features of a turn, apart from its words, that decide how a template treats it."""

    role: str
    has_text: bool
    has_reasoning: bool
    call_ids: tuple[int, ...]
    answers: int


class History:
    """Finds and caches the repairs that each shape of conversation needs on one template."""

    def __init__(
        self,
        template: Template,
        family: Family,
        tools: Sequence[ToolDefinition],
        *,
        writes_calls: bool,
    ) -> None:
        """`tools` stand in for the real tools while a conversation's shape is tried."""
        self._template = template
        self._tools = tools
        self._family = family
        lead = GLUE if family.calls_follow_role else ""
        calls_as_text = partial(repairs.calls_as_text, syntax=family.syntax.calls[0], lead=lead)
        self._mandatory: list[Repair] = [] if writes_calls else [calls_as_text]
        if isinstance(family.syntax.calls[0].arguments, ElementArguments):
            self._mandatory.insert(0, repairs.flag_keys)
        if family.result_role is None:
            self._mandatory.append(repairs.results_as_user)
        # From the mildest to the most drastic.
        self._candidates: list[Repair] = [
            repairs.merge_repeats,
            repairs.later_system_as_user,
            repairs.one_call_each,
            repairs.text_before_calls,
            repairs.system_as_user,
            repairs.alternate,
            calls_as_text,
            repairs.results_as_user,
            repairs.alternate,
        ]
        self._repairs_for = lru_cache(maxsize=256)(self._find_repairs)
        self._shows_names = lru_cache(maxsize=256)(self._probe_names)

    def fit(self, turns: Sequence[Turn], *, has_tools: bool) -> list[Turn]:
        """Return the turns in a shape that the template renders in full."""
        turns = self._with_plain_ids(turns)
        for roles, repair in _NAME_REPAIRS.items():
            named = tuple(at for at, turn in enumerate(turns) if turn.name and turn.role in roles)
            if named and not self._shows_names(_shapes(turns), has_tools, named):
                turns = repair(turns)
        return self._apply(self._repairs_for(_shapes(turns), has_tools), turns)

    def _apply(self, chosen: Sequence[Repair], turns: Sequence[Turn]) -> list[Turn]:
        for repair in [*self._mandatory, *chosen]:
            turns = repair(turns)
        role = self._family.result_role or "tool"
        return [replace(turn, role=role) if turn.role == "tool" else turn for turn in turns]

    def _find_repairs(self, shapes: tuple[_TurnShape, ...], has_tools: bool) -> list[Repair]:
        """Add repairs until nothing is lost, and then remove those that were not needed."""
        skeleton, placeholders = _skeleton(shapes)
        tools = self._tools if has_tools else ()

        def problem_with(chosen: Sequence[Repair]) -> ModelInvalidRequestError | None:
            try:
                text = self._template.render(self._apply(chosen, skeleton), tools)
            except RenderError as error:
                return error.with_traceback(None)  # The traceback would form a reference cycle.
            if placeholders <= set(_PLACEHOLDER.findall(text)):
                return None
            return ModelInvalidRequestError(
                "The chat template leaves out some of these messages. Pass another `chat_template`."
            )

        chosen: list[Repair] = []
        while problem := problem_with(chosen):
            if len(chosen) == len(self._candidates):
                raise problem
            chosen.append(self._candidates[len(chosen)])
        for at in reversed(range(len(chosen) - 1)):
            if not problem_with(fewer := chosen[:at] + chosen[at + 1 :]):
                chosen = fewer
        return chosen

    def _probe_names(
        self, shapes: tuple[_TurnShape, ...], has_tools: bool, named: tuple[int, ...]
    ) -> bool:
        """Whether the names of the turns at these indexes survive the repairs and the template."""
        skeleton, _ = _skeleton(shapes)
        for at in named:
            skeleton[at] = replace(skeleton[at], name=f"zn{at}nz")
        fitted = self._apply(self._repairs_for(shapes, has_tools), skeleton)
        text = self._template.render(fitted, self._tools if has_tools else ())
        return len(set(_NAME_PLACEHOLDER.findall(text))) == len(named)

    def _with_plain_ids(self, turns: Sequence[Turn]) -> list[Turn]:
        """Give calls ids that every template takes, and give results their tool's name."""
        result = []
        known: dict[str, Call] = {}
        count = 0
        for turn in turns:
            calls = []
            for call in turn.calls:
                known[call.id] = replace(call, id=self._plain_id(call, count))
                calls.append(known[call.id])
                count += 1
            if turn.role == "tool":
                answered = known.get(turn.call_id) or Call(turn.name, id=_hashed(turn.call_id))
                turn = replace(turn, call_id=answered.id, name=answered.name or "tool")
            result.append(replace(turn, calls=tuple(calls)))
        return result

    def _plain_id(self, call: Call, index: int) -> str:
        if self._family.id_pattern:
            return self._family.id_pattern.format(name=call.name, index=index)
        return _hashed(call.id or str(index))


def _hashed(call_id: str) -> str:
    """Return an id of nine letters or digits, which Mistral's templates demand."""
    if re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _shapes(turns: Sequence[Turn]) -> tuple[_TurnShape, ...]:
    numbers: dict[str, int] = {}

    def number(call_id: str) -> int:
        return numbers.setdefault(call_id, len(numbers))

    return tuple(
        _TurnShape(
            turn.role,
            bool(turn.text),
            bool(turn.reasoning),
            tuple(number(call.id) for call in turn.calls),
            number(turn.call_id),
        )
        for turn in turns
    )


def _skeleton(shapes: Sequence[_TurnShape]) -> tuple[list[Turn], set[str]]:
    """Return a conversation of these shapes, and the unique words that must survive in it."""
    placeholders: set[str] = set()

    def placeholder() -> str:
        placeholders.add(word := f"zq{len(placeholders)}qz")
        return word

    turns = [
        Turn(
            shape.role,
            placeholder() if shape.has_text else "",
            "thought" if shape.has_reasoning else "",
            tuple(Call("toolqa", {"keyqa": placeholder()}, f"{n:09}") for n in shape.call_ids),
            f"{shape.answers:09}" if shape.role == "tool" else "",
            "toolqa" if shape.role == "tool" else "",
        )
        for shape in shapes
    ]
    return turns, placeholders
