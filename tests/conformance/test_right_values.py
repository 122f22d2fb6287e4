"""Values that Granite writes when left alone reach the user unchanged."""

import datetime
from contextlib import suppress

import pytest
from pydantic import BaseModel, Field, HttpUrl, NaiveDatetime, ValidationError, create_model

from tests.support.calls import WEATHER, calls_of, tool
from tests.support.engines import info
from tests.support.models import NATIVE_TOOLS

pytestmark = pytest.mark.slow_on("transformers")
TEXT, INT = {"type": "string"}, {"type": "integer"}
BAIKAL = "https://ru.wikipedia.org/wiki/Байкал"


class Place(BaseModel):
    city: str


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.parametrize(
    ("name", "field", "request_text", "expected"),
    [
        ("learning_rate", (float, Field(gt=0)), "Train with learning rate 3e-4.", 0.0003),
        ("where", (Place | dict[str, int], ...), "The city is Oslo.", Place(city="Oslo")),
        ("url", (HttpUrl, ...), f"Open {BAIKAL}", HttpUrl(BAIKAL)),
        ("name", (str, Field(pattern=r"^[\w ]+$")), "Greet Jörg Müller.", "Jörg Müller"),
        ("at", (datetime.time, ...), "Set an alarm for 06:45.", datetime.time(6, 45)),
        (
            "at",
            (NaiveDatetime, ...),
            "Set an alarm for 2027-03-01 at 06:45.",
            datetime.datetime(2027, 3, 1, 6, 45),
        ),
    ],
    ids=["exponent", "union", "address", "accents", "time", "naive"],
)
def test_a_pydantic_field(engine, granite, method, name, field, request_text, expected):
    """Where the weights alone write a valid call, that call is the expected one."""
    model = create_model("Act", **{name: field})
    options = {"method": method, "include_raw": True, "return_prompt": True}
    result = granite.with_structured_output(model, **options).invoke(request_text)
    if method == "function_calling":
        with engine.llm(NATIVE_TOOLS, max_tokens=80, skip_special_tokens=False) as llm:
            alone = granite.chat_format.parse(llm.invoke(result["raw"].response_metadata["prompt"]))
        with suppress(ValidationError, IndexError):
            expected = getattr(model(**alone.tool_calls[0]["args"]), name)
    assert getattr(result["parsed"], name) == expected


def _with(definition, **rules):
    function = definition["function"]
    return {**function, "parameters": {**function["parameters"], **rules}}


_CONTACTS = {
    "$defs": {
        "mail": {"type": "object", "properties": {"email": TEXT}, "required": ["email"]},
        "tel": {"type": "object", "properties": {"phone": TEXT}, "required": ["phone"]},
    },
    "oneOf": [{"$ref": "#/$defs/mail"}, {"$ref": "#/$defs/tel"}],
}
_SORT = tool("list_posts", "List posts.", sort={"type": "array", "enum": ["newest", "oldest"]})


@pytest.mark.parametrize(
    ("tools", "request_text", "expected"),
    [
        (
            [_with(tool("update", phone=TEXT, city=TEXT, country=TEXT), minProperties=1)],
            "Update my city to Oslo and my phone to 555-0142.",
            {"city": "Oslo", "phone": "555-0142"},
        ),
        (
            [_with(tool("send", "Send a text.", required=["text"], text=TEXT), **_CONTACTS)],
            'Send the text "Hello" to the phone 555-0142.',
            {"text": "Hello", "phone": "555-0142"},
        ),
        (
            [tool("set_limit", required=["limit"], limit={**INT, "nullable": True})],
            "Set the limit to null.",
            {"limit": None},
        ),
        ([WEATHER, _SORT], "Weather in Oslo?", {"city": "Oslo"}),
    ],
    ids=["key order", "one of", "nullable", "odd neighbour"],
)
def test_a_tools_arguments(granite, tools, request_text, expected):
    reply = granite.bind_tools(tools).invoke(request_text)
    assert [arguments for _, arguments in calls_of(reply)] == [expected]


@pytest.mark.parametrize("kind", ["text", "input_text", "text-plain"])
def test_a_second_call_with_a_round_number_is_kept(granite, kind):
    order = tool("get_order", "Look up an order.", required=["order_id"], order_id=TEXT)
    block = {"type": kind, "text": "Get the weather in Oslo and look up order 12345."}
    reply = granite.bind_tools([WEATHER, order]).invoke([("user", [block])])
    assert calls_of(reply)[1:] == [("get_order", {"order_id": "12345"})]


def test_a_second_call_with_a_computed_amount_is_kept(granite):
    refund = tool("refund", "Refund money.", required=["amount_in_cents"], amount_in_cents=INT)
    reply = granite.bind_tools([WEATHER, refund]).invoke(
        "Get the weather in Oslo and refund $12.30."
    )
    assert calls_of(reply)[1:] == [("refund", {"amount_in_cents": 1230})]


def test_one_message_gets_one_choice_however_it_is_read(granite):
    cancel = tool("cancel_order", "Cancel an order.", required=["order_id"], order_id=TEXT)
    bound, question = granite.bind_tools([cancel]), "Cancel my last order now."
    first, *others = bound.stream(question, stream_tool_calls=True)
    replies = [bound.invoke(question), bound.invoke(question, logprobs=True), sum(others, first)]
    assert len({bool(reply.tool_calls) for reply in replies}) == 1


def test_a_general_question_is_answered_beside_unrelated_tools(granite):
    tools = [
        tool("find_customer", "Look up a customer.", required=["email"], email=TEXT),
        tool("book_room", "Book a room.", required=["room"], room=TEXT),
    ]
    assert (
        "Shakespeare" in granite.bind_tools(tools, max_tokens=24).invoke("Who wrote Hamlet?").text
    )


def test_a_stop_that_names_a_control_token_ends_a_completion(engine, granite):
    prompt = granite.chat_format.render(["Say hello."])
    with engine.llm(NATIVE_TOOLS, max_tokens=40, ignore_eos=True) as llm:
        stopped = info(llm, prompt, stop=["<|end_of_text|>"])
    assert stopped["finish_reason"] == "stop" and "<|" not in stopped["text"]


def test_logprobs_spell_a_structured_answer(granite):
    schema = {"type": "object", "properties": {"team": {"enum": ["billing", "sales"]}}}
    options = {"response_format": schema, "logprobs": True, "return_prompt": True}
    reply = granite.invoke("I was charged twice.", **options)
    metadata = reply.response_metadata
    assert "".join(entry["token"] for entry in metadata["logprobs"]["content"]) == reply.text
    assert granite.get_num_tokens(metadata["prompt"]) == reply.usage_metadata["input_tokens"]
