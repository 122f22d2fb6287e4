"""The chat layer's one entry: from messages and a `ReplyPlan` to a prompt, grammar and parser."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from langchain_core.exceptions import ModelInvalidRequestError
from langchain_core.messages import BaseMessage

from langchain_localllm._runtime.loaded import ModelInfo
from langchain_localllm._runtime.prompt import Prompt
from langchain_localllm._runtime.request import Outline, ReasoningSpan
from langchain_localllm._runtime.vision import PromptText
from langchain_localllm._runtime.vocabulary import Vocabulary

from .formats.detect import detect_format
from .grammar.reply import reply_grammar
from .outlines import outlines_of
from .parse.message import MessageParser
from .plan import ReplyPlan
from .prompt.answer_as_call import AnswerAsCall
from .prompt.escaping import END, Escaper
from .prompt.instructions import with_guidance
from .prompt.messages import to_turns
from .prompt.render import TemplateFormat
from .prompt.repairs import reasoning_as_text
from .prompt.sandbox import within
from .prompt.sources import with_sources
from .prompt.template import Template, named_templates
from .review import CallReview
from .schema.quotes import Source
from .syntax import ATOM, ReplyStart, ReplySyntax
from .turns import Turn

_MARKER_SHAPE = re.compile(r"[|\uff5c]|^<.+>$|^\[.+\]$|^\u25c1.+\u25b7$")
# Gemma has added tokens for these, and learnt them as the text of web pages.
_HTML_TAG = re.compile(
    "</?(table|caption|thead|tbody|tfoot|t[rhd]|h[1-6]|blockquote|strong|em|[abiusp]|su[bp]|code"
    "|html|body|img|span|div|[uo]l|li|br|iframe|footer)>"
)
_REASONING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class PreparedChat:
    """All that a request needs from the chat layer."""

    prompt: Prompt
    returned_prompt: str | None
    """The prompt's text, if the caller asked for it."""
    grammar: str | None
    new_parser: Callable[[], MessageParser]
    stops: Sequence[str]
    """Markers or strings that end the reply, as the model's end tokens do."""
    markup: frozenset[int]
    """The control tokens that the parser needs to see."""
    reasoning: ReasoningSpan | None
    outlines: Sequence[Outline]
    opens_as_outlined: bool
    value_openers: tuple[str, ...]
    """The texts that open a call or JSON. After one of them, a repetition loop ends the reply."""
    review: CallReview | None
    """The review of the choice between calling and answering, if this reply gets one."""
    sources: Sequence[Source] | None
    """The text that a `Quote` may come from. None if no schema has one."""


class Formatter:
    """Formats conversations for one model. `ChatFormat` is its public wrapper."""

    def __init__(
        self,
        templates: Mapping[str, str] | str,
        bos_token: str,
        eos_token: str,
        tool_format: str | None = None,
        model: ModelInfo | None = None,
    ) -> None:
        templates = named_templates(templates) if isinstance(templates, str) else templates
        detect = partial(detect_format, bos_token=bos_token, eos_token=eos_token, name=tool_format)
        self._vision, self._advice = model and model.vision, model.vision_advice if model else ""
        if self._vision and self._vision.is_templated:
            detect = partial(detect, image_token=self._vision.placeholder)
        self.plain = detect(templates.get("default") or next(iter(templates.values())))
        self.with_tools = detect(templates["tool_use"]) if "tool_use" in templates else self.plain
        markup = self.plain.markup + self.with_tools.markup
        self._escaper = Escaper(_markers(model.vocabulary, markup) if model else ())

    def prepare(
        self, messages: Sequence[BaseMessage], plan: ReplyPlan, model: ModelInfo
    ) -> PreparedChat:
        """Return the prompt's tokens, the grammar, the drafts and the parser for one reply."""
        prompt, syntax, start = self.render(messages, plan)
        plan = with_sources(plan, messages)
        vocabulary, literals = model.vocabulary, syntax.literals()
        vocabulary.check_may_fit(prompt.text, model.context_length, model.context_advice)
        encoded = self.encode(prompt, vocabulary)
        preamble = _preamble_length(prompt.text, encoded.tokens, messages, vocabulary)
        has_bare_prose, follows_user = plan.has_bare_prose(syntax), messages[-1].type == "human"
        is_open_choice = plan.may_call and has_bare_prose and follows_user and not start.in_text
        # No review after reasoning, which has weighed the call, or with images, which are slow.
        skips_review = not plan.review_calls or start.reasoning == "open" or prompt.images
        is_reviewed = is_open_choice and not skips_review
        outlines = outlines_of(plan, syntax)
        # After a tool's result prose is as likely as a call, so no opening is drafted.
        opens_at_once = start.reasoning == "over" and (follows_user or not has_bare_prose)
        return PreparedChat(
            prompt=Prompt(*encoded.parts, preamble=preamble),
            returned_prompt=prompt.text if plan.return_prompt else None,
            grammar=reply_grammar(plan, syntax, start, model.grammars.controls),
            new_parser=partial(MessageParser, plan, syntax, start),
            # A constrained answer ends when it is complete, whatever words are in it.
            stops=[stop for stop in syntax.stops if not plan.answer or stop in vocabulary.added],
            markup=frozenset(t for text, t in vocabulary.controls.items() if text in literals),
            reasoning=self._reasoning_span(plan, syntax, start, model),
            outlines=outlines,
            opens_as_outlined=bool(outlines) and opens_at_once,
            value_openers=_value_openers(plan, syntax, start),
            review=CallReview(messages, plan, syntax, vocabulary.pieces) if is_reviewed else None,
            sources=plan.sources,
        )

    def encode(self, text: PromptText, vocabulary: Vocabulary) -> Prompt:
        """Tokenize a rendered prompt, with a part for each of its images."""
        if not (self._vision and text.images):
            return Prompt(vocabulary.encode_prompt(text.text, text.cuts))
        prompt = Prompt(*self._vision.encode(text, vocabulary))
        if prompt.media_at(len(prompt) - 1):
            raise ModelInvalidRequestError("The prompt ends with an image. Put some text after it.")
        return prompt

    def _reasoning_span(
        self, plan: ReplyPlan, syntax: ReplySyntax, start: ReplyStart, model: ModelInfo
    ) -> ReasoningSpan | None:
        """Return what the runtime needs to close the reasoning, or None if there can be none."""
        if (markers := syntax.reasoning) is None or start.reasoning == "over":
            return None
        opener, closer = markers.open.strip(), markers.close.strip() or markers.close
        # A model that opens its reasoning with a newline ignores a closer in mid-line.
        has_lines = re.search(rf"{re.escape(opener)}(\n|\\n)", self.plain.markup)
        closing = f"\n{markers.close}" if has_lines and markers.close[0] != "\n" else markers.close
        closed = ReplyStart("over", needs_space=not closing[-1].isspace())
        after = reply_grammar(plan, syntax, closed, model.grammars.controls, after_cut=True)
        return ReasoningSpan(
            opener="" if start.reasoning == "open" else opener,
            closer=closer,
            budget=plan.reasoning_budget,
            closing_tokens=tuple(model.vocabulary.encode_inside(closing)),
            first_of_closer=ATOM.findall(closer)[0],
            answer_grammar=model.grammars.compile(after) if after else None,
        )

    @within(seconds=15)
    def render(
        self, messages: Sequence[BaseMessage], plan: ReplyPlan
    ) -> tuple[PromptText, ReplySyntax, ReplyStart]:
        """Return the prompt's text, the reply's syntax, and the state in which the reply begins."""
        turns, images = to_turns(messages, self._escaper, None if self._vision else self._advice)
        as_call = AnswerAsCall.of(plan, self.with_tools)
        uses_tools = plan.may_call or any(turn.calls for turn in turns)
        chosen = self.with_tools if uses_tools or as_call else self.plain
        text = self._render_turns(turns, plan, chosen, as_call)
        placeholder = self._vision.placeholder if self._vision else ""
        prompt = self._escaper.resolve(text, images, placeholder)
        if len(prompt.images) < len(images):
            raise ModelInvalidRequestError(
                "The chat template leaves out some of these images. Pass another `chat_template`."
            )
        syntax = chosen.syntax
        if not plan.tools.schemas:
            syntax = replace(syntax if uses_tools else chosen.syntax_without_tools, calls=())
        if plan.continue_final_message:
            return prompt, syntax, ReplyStart("over", in_text=True)
        syntax = syntax.for_prompt(prompt.text)
        prompt, start = _start_reply(prompt, syntax, plan.reasoning)
        if as_call:
            prompt = replace(prompt, text=prompt.text + as_call.opening)
            return prompt, replace(syntax, hidden=(as_call.closing,)), ReplyStart("over", True)
        return prompt, syntax, start

    def _render_turns(
        self,
        turns: list[Turn],
        plan: ReplyPlan,
        chosen: TemplateFormat,
        as_call: AnswerAsCall | None,
    ) -> str:
        """Run the template over the turns, our instructions and the tools. Return escaped text."""
        escape = self._escaper.escape
        if chosen.reasons_in_text and chosen.syntax.reasoning:
            turns = reasoning_as_text(turns, chosen.syntax.reasoning)
        if plan.continue_final_message:
            turns[-1] = _left_open(turns[-1])
        if plan.may_answer and not as_call:
            turns = with_guidance(turns, plan, chosen.family, escape)
        chosen.check_variables(plan.variables)
        variables = escape({**_reasoning_variables(chosen.template, plan), **plan.variables})
        # With tool_choice="none" the model is not shown what it may not use.
        tools = plan.tools.definitions if plan.may_call else [as_call.tool] if as_call else ()
        return chosen.render(turns, escape(tools, mends=True), variables)


def _start_reply(
    prompt: PromptText, syntax: ReplySyntax, reasons: bool | None
) -> tuple[PromptText, ReplyStart]:
    """Return the prompt and the reply's start. If `reasons` is False, close any reasoning."""
    start, reasoning = ReplyStart.after(prompt.text, syntax), syntax.reasoning
    if reasons and reasoning is None:
        raise ModelInvalidRequestError(
            "reasoning=True needs a template with reasoning markers. This model's has none."
        )
    if reasons is not False or reasoning is None or start.reasoning == "over":
        return prompt, start
    # The template has no switch for reasoning, so end the prompt with an empty block of it.
    text = prompt.text + (reasoning.open if start.reasoning == "possible" else "") + reasoning.close
    return replace(prompt, text=text), ReplyStart("over", not text[-1].isspace())


def _value_openers(plan: ReplyPlan, syntax: ReplySyntax, start: ReplyStart) -> tuple[str, ...]:
    if plan.json_answer:
        return ("",) if start.reasoning == "over" else ("{", "[")
    return syntax.call_openings(plan.tools.callable_names)


def _left_open(turn: Turn) -> Turn:
    """Mark a final assistant turn, so that the prompt ends inside its text."""
    if turn.role != "assistant" or turn.calls:
        raise ModelInvalidRequestError(
            "continue_final_message needs the last message to be an AIMessage of text."
        )
    return replace(turn, text=turn.text + END)


def _preamble_length(
    text: str, tokens: Sequence[int], messages: Sequence[BaseMessage], vocabulary: Vocabulary
) -> int:
    """Count the tokens of system prompt and tools before a first question. 0 in later turns."""
    *earlier, last = messages
    question = last.text.strip()
    if any(message.type != "system" for message in earlier) or not question or question not in text:
        return 0
    count, left = len(tokens), len(text[text.rfind(question) :].encode())
    # One more, since the token before the question may join its first word.
    while count and left >= 0:
        count -= 1
        left -= len(vocabulary.pieces[tokens[count]])
    return count


def _markers(vocabulary: Vocabulary, markup: str) -> list[str]:
    """Return the added tokens that are markup, and so must be escaped in messages."""

    def is_marker(text: str) -> bool:
        return bool(_MARKER_SHAPE.search(text)) and not _HTML_TAG.fullmatch(text)

    return [
        text
        for text, token in vocabulary.added.items()
        if len(text) > 1
        and not text.isspace()
        and (token in vocabulary.control_ids or text in markup or is_marker(text))
    ]


def _reasoning_variables(template: Template, plan: ReplyPlan) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if plan.reasoning is not None:
        variables = dict.fromkeys(_REASONING_SWITCHES, plan.reasoning)
    if plan.reasoning_effort is not None:
        if not template.reads("reasoning_effort"):
            raise ModelInvalidRequestError(
                "This model's template has no `reasoning_effort`. Use `reasoning` to switch "
                "reasoning on or off, and `reasoning_budget` to cap it."
            )
        variables["reasoning_effort"] = plan.reasoning_effort
    return variables
