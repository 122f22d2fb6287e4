"""Four families from before templates took tools. Each puts the tools into the prompt its way."""

from collections.abc import Sequence
from dataclasses import replace

from ..call_writer import to_json, write_calls
from ..prompt.escaping import END
from ..prompt.repairs import one_call_each
from ..schema.tools import ToolDefinition
from ..syntax import CallSyntax, PythonArguments, ReplySyntax, Span
from ..turns import Turn, with_instructions

Tools = Sequence[ToolDefinition]

CHATGLM3_CALL = CallSyntax(
    name_close="\n```python\ntool_call",
    arguments=PythonArguments(),
    call_close="\n```",
    parallel=False,
)
INTERNLM2_CALL = CallSyntax(
    call_open='<|action_start|><|plugin|>\n{"name": "',
    name_close='", "parameters": ',
    call_close="}<|action_end|>",
    parallel=False,
)
GORILLA_CALLS = (
    CallSyntax(arguments=PythonArguments(), parallel=False),
    CallSyntax(call_open="<<function>>", arguments=PythonArguments()),  # version 2
)
REACT = ReplySyntax(
    reasoning=Span("Thought:", "\n"),
    text_open="Final Answer:",
    calls=(
        CallSyntax(
            call_open="Action: ", name_close="\nAction Input: ", parallel=False, only_at_start=True
        ),
    ),
    stops=("\nObservation:",),
)


def present_chatglm3(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    listing = to_json(_functions(tools), indent=4)
    text = f"Use these tools where they help you to answer:\n{listing}"
    return with_instructions(turns, text) if tools else list(turns)


def present_internlm2(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    plugin = [Turn("system name=<|plugin|>", to_json(_functions(tools), indent=4))] if tools else []
    at = int(turns[0].role == "system")
    return [*turns[:at], *plugin, *turns[at:]]


def present_gorilla(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    listing = to_json(_functions(tools))
    return _in_last_question(turns, "", f" <<function>> {listing}") if tools else list(turns)


def present_react(turns: Sequence[Turn], tools: Tools) -> list[Turn]:
    """Fold calls, results and the answer into one turn, which goes on after each result."""
    folded: list[Turn] = []
    in_round = False
    for turn in one_call_each(turns):
        step = _react_step(turn, in_round)
        if step is None:
            folded.append(turn)
        elif in_round:
            folded[-1] = replace(folded[-1], text=f"{folded[-1].text}\n{step}")
        else:
            folded.append(Turn("assistant", step))
        in_round = bool(turn.calls) or turn.role == "tool"
    if in_round:
        folded[-1] = replace(folded[-1], text=f"{folded[-1].text}\nThought:{END}")
    return _in_last_question(folded, _react_instructions(tools), "") if tools else folded


def _react_step(turn: Turn, in_round: bool) -> str | None:
    if turn.role == "tool":
        return f"Observation: {turn.text}"
    if turn.calls:
        thought = " ".join(filter(None, (turn.reasoning, turn.text))) or "I need a tool."
        return f"Thought: {thought}\n{write_calls(REACT.calls[0], turn.calls)}"
    if in_round and turn.role == "assistant":
        return f"Thought: {turn.reasoning or 'I can answer now.'}\nFinal Answer: {turn.text}"
    return None


def _react_instructions(tools: Tools) -> str:
    functions = _functions(tools)
    listing = "\n\n".join(
        f"{f['name']}: {f['description']} Parameters: {to_json(f['parameters'])}" for f in functions
    )
    return (
        f"These tools can help with the question below:\n\n{listing}\n\n"
        "Work in steps, with one line for each keyword:\n\n"
        "Thought: your plan for this step\n"
        f"Action: one of [{', '.join(f['name'] for f in functions)}]\n"
        "Action Input: its parameters, as a JSON object\n"
        "Observation: what the tool returned\n\n"
        "Take as many steps as you need, or none, and end like this:\n\n"
        "Thought: why you can answer\n"
        "Final Answer: your answer\n\n"
        "Question: "
    )


def _functions(tools: Tools) -> list[ToolDefinition]:
    return [tool["function"] for tool in tools]


def _in_last_question(turns: Sequence[Turn], before: str, after: str) -> list[Turn]:
    """Put `before` and `after` around the user's last message."""
    result = list(turns)
    questions = [at for at, turn in enumerate(result) if turn.role == "user"]
    if not questions:
        return [*result, Turn("user", before + after)]
    question = result[questions[-1]]
    result[questions[-1]] = replace(question, text=before + question.text + after)
    return result
