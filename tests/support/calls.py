"""Tools and calls that are hard to write, and a check of a template against them."""

import json
import random

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_localllm import ChatFormat
from langchain_localllm._chat.call_writer import write_calls
from langchain_localllm._chat.formats.probe import _call_turn, probe
from langchain_localllm._chat.parse.message import MessageParser
from langchain_localllm._chat.plan import ReplyPlan
from langchain_localllm._chat.schema.tools import Toolset
from langchain_localllm._chat.syntax import ReplyStart
from langchain_localllm._chat.turns import Call
from tests.support.scripted import BOS, EOS, ByteVocabulary, markers_in, scripted_chat

PLAIN = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
NATIVE = "{% if tools %}<|system|>{{ tools | tojson }} Use <tool_call>.<|end|>{% endif %}" + PLAIN


def written_call(name, arguments):
    """A call in the syntax of those two templates. The arguments may be given as JSON text."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def tool(name, description="", /, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _typed(kind, **more):
    return {"type": kind, "description": f"some {kind}", **more}


SEND = tool(
    "send_note",
    "Send a note to an address.",
    required=["note", "zip"],
    note=_typed("string"),
    zip=_typed("string"),
    code=_typed("string"),
    count=_typed("integer"),
    urgent=_typed("boolean"),
    address=_typed(
        "object",
        properties={"city": _typed("string"), "floors": _typed("array", items=_typed("number"))},
    ),
)
WEATHER = tool("get_weather", "Look up the weather.", required=["city"], city=_typed("string"))
CLOCK = tool("get_time", "Read the clock.")
TOOLS = [SEND, WEATHER, CLOCK]

HARD = {
    "zip": "02134",
    "note": '  She said "hi", it\'s {fine} \\ <b>[ok]</b>\n\t你好 🙂\n',
    "code": "42",
    "address": {"city": '東京 "east"', "floors": [1, -2.5]},
    "urgent": True,
    "count": 3,
}


def calls_of(message):
    return [(call["name"], call["args"]) for call in message.tool_calls]


def round_of(*calls, text="", reasoning=None):
    """A question, calls, and a result for each."""
    made = [{"name": n, "args": args, "id": f"id{i}" * 3} for i, (n, args) in enumerate(calls)]
    kwargs = {"reasoning_content": reasoning} if reasoning else {}
    return [
        HumanMessage("Please do it."),
        AIMessage(text, tool_calls=made, additional_kwargs=kwargs),
        *(ToolMessage(f"result{i}", tool_call_id=call["id"]) for i, call in enumerate(made)),
    ]


def format_of(chat_format):
    return chat_format._formatter.with_tools


def as_written(chat_format, *calls):
    """The calls as they stand in a prompt: in the template's own writing, if it writes them."""
    found = format_of(chat_format)
    made = [Call(name, args, f"id{i}" * 3) for i, (name, args) in enumerate(calls)]
    if found.writes_calls:
        findings = probe(found.template)
        text = _call_turn(findings.template, made, findings.syntax.reasoning).calls.strip()
    else:
        text = write_calls(found.syntax.calls[0], made)
    assert text in chat_format.render(round_of(*calls), TOOLS)
    return text


def after_reasoning(chat_format):
    """What a model writes first where the prompt has opened its reasoning."""
    syntax = format_of(chat_format).syntax
    start = ReplyStart.after(chat_format.render(["Hi"], TOOLS), syntax)
    return "Let me see." + syntax.reasoning.close if start.reasoning == "open" else ""


_USUAL_TOOLSET = Toolset.of(TOOLS)  # Made once, since each split of a text is parsed anew.


def parse_in_pieces(chat_format, pieces, tools=TOOLS, prompt="", *, cut=False, **options):
    syntax = format_of(chat_format).syntax
    plan = ReplyPlan(_USUAL_TOOLSET if tools is TOOLS else Toolset.of(tools), **options)
    parser = MessageParser(plan, syntax, ReplyStart.after(prompt, syntax))
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut=cut)
    return parser.message(response_metadata={"interventions": parser.interventions})


def chat_on(template, *replies, are_controls=True, **options):
    """A scripted chat model with a token for each of the template's markers."""
    chat_format = ChatFormat.from_template(
        template, BOS, EOS, tool_format=options.get("tool_format")
    )
    vocabulary = ByteVocabulary(
        markers_in(format_of(chat_format).markup), are_controls=are_controls
    )
    return scripted_chat(template, *replies, vocabulary=vocabulary, **options)


def check_hard_calls(template):
    """Raise unless hard calls render, parse back under any chunking, and pass the grammar."""
    chat_format = ChatFormat.from_template(template, BOS, EOS)
    calls = [("send_note", HARD), ("get_time", {})]
    is_parallel = format_of(chat_format).syntax.calls[0].parallel
    for wanted in [calls[:1], calls[1:], calls][: 3 if is_parallel else 2]:
        text = as_written(chat_format, *wanted)
        # One character at a time meets every boundary. These add long pieces on either side.
        cuts = random.Random(template).sample(range(len(text)), min(len(text), 24))
        splits = [[text[:at], text[at:]] for at in cuts]
        for pieces in [text, *splits]:
            parsed = parse_in_pieces(chat_format, pieces)
            assert (calls_of(parsed), parsed.text, parsed.invalid_tool_calls) == (wanted, "", [])
        for are_controls in (True, False):
            with chat_on(
                template, after_reasoning(chat_format) + text, are_controls=are_controls
            ) as chat:
                for choice in ("auto", "any"):
                    reply = chat.bind_tools(TOOLS, tool_choice=choice).invoke("Hi")
                    assert (calls_of(reply), reply.text) == (wanted, ""), (choice, reply)
