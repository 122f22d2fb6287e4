"""Replies as a template itself renders them, and a check that they read back."""

import re

from langchain_localllm import ChatFormat
from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.formats.samples import common_start
from langchain_localllm._chat.prompt.template import RenderError
from langchain_localllm._chat.syntax import ATOM, MARKER, ReplyStart
from langchain_localllm._chat.turns import Call, Turn
from tests.support.calls import TOOLS, calls_of, chat_on, format_of, parse_in_pieces
from tests.support.scripted import BOS, EOS

QUESTION, ANSWER, THOUGHT = "Is it warm?", "It is mild.", "That is easy."
THINKING = {"enable_thinking": True, "thinking": True}
OSLO = ("get_weather", {"city": "Oslo"})
NOTE = ("send_note", {"count": 3, "note": "Tschüß & 你好", "urgent": True, "zip": "02134"})


def own_reply(chat_format, *calls, text="", reasoning="", tools=TOOLS):
    """Return the prompt and what the template renders after it, up to the turn's end token.

    The reply is None if the template refuses or drops a part of it.
    """
    found, syntax = format_of(chat_format), format_of(chat_format).syntax
    made = tuple(Call(name, args, f"id{at}" * 3) for at, (name, args) in enumerate(calls))
    question, turn = Turn("user", QUESTION), Turn("assistant", text, reasoning, made)
    variables = THINKING if reasoning else {}
    tools = [*map(found.tool_display.fit, tools)] if found.tool_display else tools
    prompt = found.template.render([question], tools, **variables)
    try:
        whole = found.template.render(
            [question, turn], tools, add_generation_prompt=False, **variables
        )
    except RenderError:
        return prompt, None
    asked, whole = (rendered.rpartition(QUESTION)[2] for rendered in (prompt, whole))
    reply = whole.removeprefix(common_start(asked, whole))
    # Command R+ ends each rendering with a system turn, which is no part of the reply.
    if instructions := re.search(
        rf"(?s)(?:{MARKER}){{2}}\w+ .{{200,}}(?=(?:{MARKER}){{3}})", asked
    ):
        reply = whole.partition(ATOM.findall(asked)[-1])[2].partition(instructions[0])[0]
    ends = [at for stop in (*syntax.stops, EOS) if (at := reply.find(stop)) >= 0]
    reply = reply[: min(ends, default=None)]
    is_whole = all(part in reply for part in [text, reasoning, *(name for name, _ in calls)])
    return prompt, _with_reasoning_closed(prompt, reply, syntax) if is_whole else None


def _with_reasoning_closed(prompt, reply, syntax):
    """Some templates open reasoning in the generation prompt, and leave it out of past turns."""
    is_open = ReplyStart.after(prompt, syntax).reasoning == "open"
    is_unclosed = is_open and syntax.reasoning.close.strip() not in reply
    return syntax.reasoning.close + reply if is_unclosed else reply


def parts_of(message):
    assert message.invalid_tool_calls == []
    thought = message.additional_kwargs.get("reasoning_content", "")
    return calls_of(message), message.text.strip(), thought


def check_own_replies(source):
    """Raise unless the template's own answers and calls pass the grammar and read back."""
    chat_format = ChatFormat.from_template(source, BOS, EOS)
    found = format_of(chat_format)
    assert not found.misses_own_calls
    cases = [([], ANSWER, ""), ([NOTE], "", ""), ([NOTE, OSLO], "", ""), ([OSLO], ANSWER, "")]
    cases += [([], ANSWER, THOUGHT), ([OSLO], "", THOUGHT)] if found.syntax.reasoning else []
    checked = []
    with chat_on(source, "") as by_id, chat_on(source, "", are_controls=False) as spelled:
        for calls, text, thought in cases:
            prompt, reply = own_reply(chat_format, *calls, text=text, reasoning=thought)
            if reply is None and (calls, text) == ([NOTE], ""):
                reply = _in_our_writing(prompt, found.syntax)
            if reply is None or (calls and text and not _has_text_first(reply, found.syntax)):
                continue
            if thought and ReplyStart.after(prompt, found.syntax).reasoning == "over":
                continue
            wanted = (calls, text, thought)
            assert parts_of(parse_in_pieces(chat_format, reply, prompt=prompt)) == wanted, reply
            switches = {k: v for k, v in THINKING.items() if thought and found.template.reads(k)}
            for chat in (by_id, spelled):
                chat.script.replies[0] = reply
                # Without tools there is no grammar, and other tokens are shown to the parser.
                for model in [chat.bind_tools(TOOLS), *([] if calls else [chat])]:
                    got = model.invoke(QUESTION, chat_template_kwargs=switches, review_calls=False)
                    assert parts_of(got) == wanted, reply
            checked.append(wanted)
    assert checked[:2] == cases[:2]


def _in_our_writing(prompt, syntax):
    """Return a call for a template that renders none."""
    call = write_calls(syntax.calls[0], [Call(*NOTE, "a1b2c3d4e")])
    return _with_reasoning_closed(prompt, call, syntax)


def _has_text_first(reply, syntax):
    """Some templates put the text of a turn with calls after them, or in the reasoning."""
    closer = re.escape(syntax.reasoning.close.strip()) if syntax.reasoning else "(?!)"
    is_thought = not syntax.shares_text_channel and re.search(rf"{ANSWER}\s*{closer}", reply)
    return reply.index(ANSWER) < reply.index(OSLO[0]) and not is_thought
