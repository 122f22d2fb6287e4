"""Schemas and other constraints on the answer."""

import json
import pickle
from dataclasses import dataclass
from typing import Literal

import pytest
from langchain_core.exceptions import ModelInvalidRequestError, OutputParserException
from pydantic import BaseModel, field_validator
from typing_extensions import TypedDict

from langchain_localllm import OutputLengthError
from langchain_localllm._chat.schema.tools import schema_of, with_object_at_root
from tests.support import templates
from tests.support.calls import chat_on
from tests.support.scripted import ByteVocabulary, scripted_chat, scripted_llm
from tests.support.templates import THINKER

every_method = pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
ANN = {"name": "Ann", "age": 3}


class Person(BaseModel):
    name: str
    age: int


class PersonDict(TypedDict):
    name: str
    age: int


@dataclass
class PersonData:
    name: str
    age: int


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int | None = None


class Family(BaseModel):
    head: Person | Cat
    children: list["Family"] = []


class Branch(TypedDict):
    size: int
    twigs: list["Branch"]


UNTITLED = {key: value for key, value in Person.model_json_schema().items() if key != "title"}
FAMILY = {
    "head": ANN,
    "children": [{"head": {"kind": "cat", "lives": None}, "children": [{"head": ANN}]}],
}
BRANCH = {"size": 1, "twigs": [{"size": 2, "twigs": []}]}
SCHEMAS = {
    "pydantic": (Person, ANN, Person(**ANN)),
    "typeddict": (PersonDict, ANN, ANN),
    "dataclass": (PersonData, ANN, PersonData(**ANN)),
    "json schema": (Person.model_json_schema(), ANN, ANN),
    "untitled": (UNTITLED, ANN, ANN),
    "recursive": (Family, FAMILY, Family(**FAMILY)),
    "recursive json schema": (Family.model_json_schema(), FAMILY, FAMILY),
    "recursive typeddict": (Branch, BRANCH, BRANCH),
}


def writing(data, schema, method, lead="", **options):
    text = json.dumps(data)
    if method == "function_calling":
        name = with_object_at_root(schema_of(schema)).get("title", "answer")
        text = f'<call>{{"name": "{name}", "arguments": {text}}}</call>'
    return chat_on(THINKER, lead + text, **options)


@every_method
@pytest.mark.parametrize("kind", SCHEMAS)
@pytest.mark.parametrize("lead", ["", "<ponder>Hm.</ponder>\n\n"], ids=["direct", "reasoned"])
async def test_each_kind_of_schema_under_each_method(method, kind, lead):
    schema, data, expected = SCHEMAS[kind]
    chat = writing(data, schema, method, lead)
    structured = chat.with_structured_output(schema, method=method)
    assert structured.invoke("Hi") == expected
    assert list(structured.stream("Hi"))[-1] == expected
    assert [value async for value in structured.astream("Hi")][-1] == expected
    assert all(f'"{key}"' in chat.script.last_prompt for key in data)


@every_method
@pytest.mark.parametrize(
    ("schema", "data"),
    [
        (Family, {"head": ANN, "children": [{"head": 5}]}),
        (Branch, {"size": 1, "twigs": [{"size": 2, "twigs": [{"size": "x"}]}]}),
    ],
)
def test_recursion_is_enforced_at_depth(method, schema, data):
    structured = writing(data, schema, method, max_tokens=200).with_structured_output(
        schema, method=method, include_raw=True
    )
    result = structured.invoke("Hi")
    assert result["parsed"] != data
    assert result["parsing_error"] is None or isinstance(result["parsing_error"], OutputLengthError)


@pytest.mark.parametrize("optional", ["note", "next"])
def test_an_optional_key_comes_anywhere(optional):
    link = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    properties = {"label": {"const": "a"}, "note": {"type": "null"}, "next": link}
    schema = {"type": "object", "properties": properties, "required": ["label"]}

    def keys_of(data):
        return list(writing(data, schema, "json_schema").with_structured_output(schema).invoke("."))

    assert keys_of({"label": "a", optional: None}) == ["label", optional]
    assert keys_of({optional: None, "label": "a"}) == [optional, "label"]


@pytest.mark.parametrize(
    ("question", "choices", "listing"),
    [
        ("Which?", ["cat", "dog"], "\n\nChoose one:\n- cat\n- dog"),
        ("Which?", ["cat", "<|im_end|>"], "\n\nChoose one:\n- cat\n- <|im_end|>"),
        ("Cat or dog?", ["cat", "dog"], ""),
        ("Which?", ["cat", *map(str, range(1000))], ""),
    ],
)
def test_chat_model_is_shown_choices_that_the_conversation_lacks(question, choices, listing):
    chat = scripted_chat("chatml", "cat", vocabulary=ByteVocabulary(["<|im_start|>", "<|im_end|>"]))
    assert chat.invoke(question, choices=choices).text == "cat"
    assert f"{question}{listing}<|im_end|>" in chat.script.last_prompt
    assert chat.script.prompts[-1].count(chat.script.vocabulary.added["<|im_end|>"]) == 1


def test_dict_grows_as_it_streams():
    values = list(
        writing(ANN, PersonDict, "json_schema").with_structured_output(PersonDict).stream("Hi")
    )
    assert {"name": "A"} in values
    assert values[-1] == ANN


@every_method
@pytest.mark.parametrize("schema", [Person, PersonDict])
def test_cut_reply_raises_and_is_not_repaired(method, schema):
    chat = writing(
        {"age": 3, "name": "A" * 99} if method == "function_calling" else {"name": "A" * 99},
        schema,
        method,
        max_tokens=80,
    )
    structured = chat.with_structured_output(schema, method=method)
    with pytest.raises(OutputLengthError, match="max_tokens"):
        structured.invoke("Hi")
    with pytest.raises(OutputLengthError):
        list(structured.stream("Hi"))
    result = chat.with_structured_output(schema, method=method, include_raw=True).invoke("Hi")
    assert result["parsed"] is None
    assert isinstance(result["parsing_error"], OutputLengthError)


def test_include_raw_invoked_and_streamed():
    structured = writing(ANN, Person, "json_schema").with_structured_output(
        Person, include_raw=True
    )
    first, *rest = structured.stream("Hi")
    for result in (structured.invoke("Hi"), sum(rest, first)):
        assert (result["parsed"], result["parsing_error"]) == (Person(**ANN), None)
        assert json.loads(result["raw"].text) == ANN


@pytest.mark.parametrize(
    ("node", "bad", "good", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 1], [1, 2], "uniqueItems"),
        ({"type": "integer", "not": {"const": 3}}, 3, 4, "not"),
        ({"type": "string", "pattern": "^(?!x).*$"}, "xy", "yx", "pattern"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, 1.5, "oneOf"),
    ],
)
def test_keyword_beyond_the_grammar_is_checked_afterwards(node, bad, good, keyword):
    schema = {"type": "object", "properties": {"x": node}, "required": ["x"]}
    chat = writing({"x": bad}, schema, "json_schema")
    for model in (chat.with_structured_output(schema), chat.bind(response_format=schema)):
        with pytest.raises(OutputParserException, match=f"`{keyword}`"):
            model.invoke("Hi")
    assert writing({"x": good}, schema, "json_schema").with_structured_output(schema).invoke(
        "Hi"
    ) == {"x": good}


def test_pydantic_validators_run():
    class Adult(Person):
        @field_validator("age")
        @classmethod
        def grown(cls, age):
            raise ValueError(f"{age} is too young")

    with pytest.raises(OutputParserException, match="3 is too young"):
        writing(ANN, Adult, "json_schema").with_structured_output(Adult).invoke("Hi")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"x": {"$ref": "other.json#/x"}}}, r"\$ref"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"type": "list"}, "not a valid JSON Schema"),
    ],
)
def test_impossible_schema_is_refused_by_name(schema, message):
    with pytest.raises(ModelInvalidRequestError, match=message):
        chat_on(THINKER, "").with_structured_output(schema).invoke("Hi")


def test_json_mode_without_a_schema_takes_any_object():
    chat = chat_on(THINKER, '{"any": [1]}')
    assert chat.with_structured_output(method="json_mode").invoke("Hi") == {"any": [1]}
    with pytest.raises(ModelInvalidRequestError, match="needs a schema"):
        chat.with_structured_output()


GBNF = '# an answer\nroot ::= "n=" digit+\ndigit ::= [0-9]\n'
CONSTRAINTS = [
    {"regex": r"^n=\d+$"},
    {"choices": ["n=1", "n=12"]},
    {"grammar": 'start: "n=" NUMBER\nNUMBER: /[0-9]+/'},
    {"grammar": GBNF},
]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_constraints_on_both_kinds_of_class(constraint):
    assert scripted_llm("12", max_tokens=4).invoke("Hi", **constraint) == "n=12"
    reply = chat_on(THINKER, "<ponder>Hm.</ponder>n=12").invoke("Hi", **constraint)
    assert (reply.text, reply.additional_kwargs) == ("n=12", {"reasoning_content": "Hm."})


def test_choice_that_spells_a_control_token_is_text():
    assert scripted_llm("").invoke("Hi", choices=["a</s>b"]) == "a</s>b"


def test_grammar_file_with_a_bom_and_crlf(tmp_path):
    path = tmp_path / "my grammar.gbnf"
    path.write_text(GBNF, encoding="utf-8-sig", newline="\r\n")
    assert scripted_llm("n=12", grammar=path).invoke("Hi") == "n=12"


@pytest.mark.parametrize(
    "constraint", [{"regex": "(a"}, {"grammar": "start: missing"}, {"grammar": "root ::= ("}]
)
def test_bad_constraint_is_refused(constraint):
    with pytest.raises(ModelInvalidRequestError, match="grammar"):
        scripted_llm("").invoke("Hi", **constraint)


def test_a_calls_constraint_replaces_the_constructors():
    llm = scripted_llm("", choices=["a"])
    assert (llm.invoke("Hi"), llm.invoke("Hi", regex="b")) == ("a", "b")
    with pytest.raises(ModelInvalidRequestError, match="only one"):
        llm.invoke("Hi", regex="b", choices=["c"])


@every_method
def test_structured_model_can_be_pickled(method):
    structured = writing(ANN, Person, method).with_structured_output(Person, method=method)
    assert pickle.loads(pickle.dumps(structured)).invoke("Hi") == Person(**ANN)


@pytest.mark.parametrize("ending", ["", "}\n</tool_call>"])
def test_a_model_with_tools_of_its_own_writes_the_answer_as_a_calls_arguments(ending):
    class Order(BaseModel):
        """An order."""

        item: str
        parts: dict

    text = '{"item": "}}", "parts": {"a": {}}}'
    template = templates.source("Qwen-Qwen2.5-7B-Instruct")
    with scripted_chat(template, f" {text}{ending}") as chat:
        chunks = list(chat.stream("Tea.", response_format=Order))
        prompt = chat.script.last_prompt
    assert "".join(chunk.text for chunk in chunks) == text
    assert not any(chunk.tool_call_chunks for chunk in chunks)
    assert chunks[-1].response_metadata["finish_reason"] == "stop"
    assert prompt.endswith('assistant\n<tool_call>\n{"name": "Order", "arguments":')
    assert '"name": "Order", "description": "An order."' in prompt


@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<response>", "</response>"),
        ("openai-gpt-oss-120b", "<|channel|>final<|message|>", "<|end|>"),
    ],
)
def test_the_marker_that_closes_an_answer_is_no_part_of_it(name, opener, closer):
    text = json.dumps({"quoted": closer})
    with scripted_chat(templates.source(name), opener + text + closer, reasoning=False) as chat:
        assert chat.invoke("Hi.", response_format={"type": "json_object"}).text == text
