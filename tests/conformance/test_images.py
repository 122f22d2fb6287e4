"""SmolVLM's real weights read pictures, on each engine that can see."""

from io import BytesIO
from types import SimpleNamespace
from typing import Literal

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from pydantic import BaseModel, Field

from tests.conformance.test_standard import OnEngine
from tests.support import pictures
from tests.support.engines import ENGINES
from tests.support.pictures import COLOURS, WORDS, about


def seeing_options(engine):
    if engine.name not in ("llamacpp", "transformers", "vllm"):
        pytest.skip("This engine takes no images.")
    engine.release()
    folder = pictures.one_tile()
    model = pictures.with_projector(folder, "q8_0") if engine.name == "llamacpp" else folder
    options = {**engine.load_options(), "model": str(model)}
    if own := options.get(f"{engine.name}_kwargs"):
        own["block_size"] = 32  # On a CPU they cache in blocks of 128, which outlast the picture.
    return options


@pytest.fixture(scope="module")
def chat(engine):
    with engine.chat_class(**seeing_options(engine), temperature=0, max_tokens=30) as model:
        yield model


class Word(BaseModel):
    word: str = Field(max_length=12)


class Colour(BaseModel):
    colour: str


class ListedColour(BaseModel):
    colour: Literal[COLOURS]


class Count(BaseModel):
    circles: int


def test_word_is_read_and_a_second_question_finds_the_picture_cached(chat):
    picture, reader = pictures.word("TIGER"), chat.with_structured_output(Word, include_raw=True)
    first = reader.invoke([about("Which word is written here?", picture)])
    second = reader.invoke(messages := [about("What does it say?", picture)])["raw"].usage_metadata
    assert chat.profile["image_inputs"] and first["parsed"].word.upper() == "TIGER"
    assert chat.get_num_tokens_from_messages(messages) > 64
    assert second["input_token_details"]["cache_read"] >= second["input_tokens"] - 40 > 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("picture", "question", "answer"),
    [
        (pictures.plain("green"), "What colour is this?", Colour(colour="green")),
        (pictures.dots(3), "How many circles are there?", Count(circles=3)),
        pytest.param(
            *(pictures.plain("green"), "What colour is this?", ListedColour(colour="green")),
            marks=pytest.mark.xfail(strict=True, reason="Shown a list, it copies the first entry."),
        ),
    ],
    ids=["colour", "count", "listed colour"],
)
def test_picture_is_read_into_a_schema(chat, picture, question, answer):
    assert chat.with_structured_output(type(answer)).invoke([about(question, picture)]) == answer


@pytest.mark.slow
def test_eight_callers_with_one_text_each_get_their_own_answer(chat):
    replies = chat.batch([[about("Which word is written here?", pictures.word(w))] for w in WORDS])
    assert [[w for w in WORDS if w in reply.text.upper()] for reply in replies] == [
        [w] for w in WORDS
    ]


class Standard(OnEngine):
    supports_image_inputs = supports_image_tool_message = True
    max_tokens = 10

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def kept_loaded(cls):
        with cls.runs_on.chat_class(**seeing_options(cls.runs_on)):
            yield

    @pytest.fixture(autouse=True)
    def drawn_instead_of_downloaded(self, monkeypatch):
        pictures.dots(2).save(file := BytesIO(), "PNG")
        download = SimpleNamespace(get=lambda *_, **__: SimpleNamespace(content=file.getvalue()))
        monkeypatch.setattr("langchain_tests.integration_tests.chat_models.httpx", download)

    @property
    def chat_model_params(self):
        return seeing_options(self.runs_on)


_OTHERS = {n: None for n in dir(ChatModelIntegrationTests) if n[:5] == "test_" and "image" not in n}
for one in ENGINES:
    title = f"Test{one.chat_class.__name__}Images"
    suite = type(title, (Standard, ChatModelIntegrationTests), {**_OTHERS, "runs_on": one})
    globals()[title] = pytest.mark.slow(suite)
del suite
