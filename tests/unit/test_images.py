"""Image blocks on their way into a prompt, and what is refused."""

import base64
import io
import socket
import struct
import sys
import time
import zlib

import pytest
from langchain_core.exceptions import ModelInvalidRequestError, ModelTimeoutError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from PIL import Image as Pillow
from PIL import ImageOps

from langchain_localllm._hub.projector import find_projector
from langchain_localllm._hub.sources import Source
from langchain_localllm._runtime.images import Image
from langchain_localllm._runtime.prompt import Media
from langchain_localllm._runtime.vision import Vision
from tests.support import templates
from tests.support.pictures import about, block, plain
from tests.support.processes import assert_runs
from tests.support.scripted import scripted_chat

PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<o><image><c>' }}{% endfor %}"
ANY_ROLE = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
USER_ONLY = ANY_ROLE.replace("is string", "is string or m.role != 'user'")
CALLED = AIMessage("", tool_calls=[{"name": "look", "args": {}, "id": "one"}])


def template(content=ANY_ROLE):
    return "{% for m in messages %}<|{{ m.role }}|>" + content + "<|end|>{% endfor %}<|assistant|>"


class SizeVision(Vision):
    """An image becomes its width, in brackets."""

    placeholder = "<image>"

    def encode(self, prompt, vocabulary):
        def spelled(image):
            return [Media(image.digest, list(b"(%d)" % image.pixels().width), image)]

        return self._interleaved(prompt, vocabulary, spelled)


def seeing(source=None, *replies, **options):
    return scripted_chat(source or template(), *replies or ["ok"], vision=SizeVision(), **options)


def wide(width, **options):
    return block(plain("red", (width, 2)), **options)


DATA = wide(7)["base64"]
URL = f"data:image/png;base64,{DATA}"


@pytest.mark.parametrize(
    "given",
    [
        wide(7),
        {"type": "image", "url": URL},
        {**wide(7), "base64": base64.encodebytes(base64.b64decode(DATA)).decode()},
        {"type": "image", "source_type": "base64", "data": DATA, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL},
        {"type": "file", "base64": DATA, "mime_type": "image/png"},
    ],
)
def test_each_shape_of_block(given):
    (chat := seeing()).invoke([HumanMessage(["See ", given, " here"])])
    assert "See <o>(7)<c> here" in chat.script.last_prompt


@pytest.mark.parametrize("content", [ANY_ROLE, USER_ONLY, PARTS])
def test_images_keep_their_places_in_every_role(content):
    chat = seeing(template(content))
    result = ToolMessage([wide(4), "d"], tool_call_id="one")
    talk = [HumanMessage([wide(1), "a", wide(2)]), AIMessage(["b", wide(3)]), "c", CALLED, result]
    usage = chat.invoke(talk).usage_metadata
    for piece in ("<o>(1)<c>a<o>(2)<c>", "b<o>(3)<c>", "<o>(4)<c>d"):
        assert piece in chat.script.last_prompt
    assert usage["input_tokens"] == chat.get_num_tokens_from_messages(talk)


def test_reasoning_and_a_schema_beside_an_image():
    chat = seeing(templates.THINKER, '<ponder>Hm.</ponder>{"a": 1}')
    reply = chat.invoke([about("?", wide(5))], response_format={"type": "json_object"})
    assert (reply.text, reply.content_blocks[0]["reasoning"]) == ('{"a": 1}', "Hm.")
    assert "(5)?" in chat.script.last_prompt


def test_text_never_becomes_an_image():
    chat = seeing()
    chat.invoke([HumanMessage(["<image>\u2e36#000", wide(1), "<ima"]), AIMessage(["<ima", "ge>"])])
    assert chat.script.last_prompt.count("(1)") == 1
    assert chat.tokenize("<image>")[0] not in chat.script.prompts[0]


def encoded(data):
    return {**wide(1), "base64": base64.b64encode(data).decode()}


def claiming(width, height):
    """A PNG whose header gives this size."""
    data = bytearray(base64.b64decode(DATA))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return encoded(data)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({**wide(1), "base64": "not*base64"}, "not base64"),
        ({**wide(1), "base64": b"bytes"}, "base64 text"),
        (encoded(b"%PDF-1.4"), "not a PNG"),
        (wide(3, kind="TIFF"), "not a PNG"),
        (encoded(base64.b64decode(block(plain("red"), "JPEG")["base64"])[:-900]), "cut short"),
        (claiming(8000, 8000), "over 50,000,000 pixels"),
        (claiming(90000, 90000), "over 50,000,000 pixels"),
        (wide(500), "times the other"),
        ({"type": "image", "url": "http://127.0.0.1:9/a.png"}, "urlopen"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "b64encode"),
        ({"type": "image", "url": __file__}, "read_bytes"),
        ({"type": "image", "file_id": "f-1"}, "no data"),
    ],
)
def test_bad_image_names_its_message_and_in_a_result_only_warns(given, cause, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    chat = seeing()
    with pytest.raises(ModelInvalidRequestError, match=f"(?s)message 2.*{cause}"):
        chat.invoke(["a", AIMessage("b"), HumanMessage([given])])
    with pytest.warns(UserWarning, match=cause):
        chat.invoke(["a", CALLED, ToolMessage([given], tool_call_id="one")])
    assert "[image left out" in chat.script.last_prompt


def test_too_many_images():
    with pytest.raises(ModelInvalidRequestError, match="Message 0 makes over 100"):
        seeing().invoke([HumanMessage([wide(1)] * 101)])


@pytest.mark.skipif(sys.platform != "linux", reason="The cap is Linux's.")
def test_largest_image_is_read_under_a_memory_cap():
    assert_runs("""
        import io, resource, psutil, PIL.Image
        from langchain_localllm._runtime.images import Image
        PIL.Image.new("P", (7000, 7000)).save(file := io.BytesIO(), "PNG", transparency=0)
        cap = psutil.Process().memory_info().vms + 10**9
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        Image(file.getvalue())
    """)


def test_what_is_transparent_becomes_white():
    clear = block(Pillow.new("RGBA", (2, 2), (0, 0, 0, 0)))
    assert Image(base64.b64decode(clear["base64"])).pixels().getpixel((0, 0)) == (255, 255, 255)


def test_model_that_cannot_see_says_so():
    chat = scripted_chat(template(), "ok")
    assert not chat.profile["image_inputs"] and seeing().profile["image_inputs"]
    with pytest.raises(ModelInvalidRequestError, match=r"Message 0 .* cannot see"):
        chat.invoke([about("?", wide(1))])


@pytest.mark.parametrize(
    ("others", "found"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"], "mmproj-F16.gguf"),
        (["eye-4b-Q8_0.gguf", "mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (["ear-Q8_0.gguf", "mmproj-ear.gguf", "mmproj-Eye-4B-f16.gguf"], "mmproj-Eye-4B-f16.gguf"),
        (["ear-Q8_0.gguf", "mmproj-F16.gguf"], None),
        (["mmproj-ear-f16.gguf"], None),
        (["._mmproj-F16.gguf"], None),
    ],
)
def test_projector_beside_a_file_must_be_its_own(tmp_path, others, found):
    for name in ["eye-4b-UD-Q4_K_XL.gguf", *others]:
        (tmp_path / name).touch()
    projector = find_projector(Source(model := tmp_path / "eye-4b-UD-Q4_K_XL.gguf"), model)
    assert (projector and projector.fetch().name) == found


def photo(exif):
    """A JPEG that is stored 40 wide and 20 high, with a white left half."""
    image = Pillow.new("RGB", (40, 20))
    image.paste("white", (0, 0, 20, 20))
    image.save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def exif_with(orientation):
    """EXIF data whose XResolution is text, where a fraction belongs."""
    tags = struct.pack("<HHIHH", 0x112, 3, 1, orientation, 0) + struct.pack("<HHI", 0x11A, 2, 3)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + b"72\0\0" + bytes(4)


@pytest.mark.parametrize("orientation", range(10))
def test_photo_with_odd_exif_is_turned_upright_once(orientation):
    (sound := Pillow.Exif())[0x112] = orientation
    expected = ImageOps.exif_transpose(Pillow.open(io.BytesIO(photo(sound))))
    found = ImageOps.exif_transpose(Image(photo(exif_with(orientation))).pixels())
    assert (found.size, found.tobytes()) == (expected.size, expected.tobytes())


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    ("exif", "width"), [(exif_with(6), 20), (b"Exif\0\0nonsense", 40), (exif_with(6)[:18], 40)]
)
def test_odd_exif_does_not_fail_a_tools_result(exif, width):
    (chat := seeing()).invoke(
        ["a", CALLED, ToolMessage([encoded(photo(exif))], tool_call_id="one")]
    )
    assert f"({width})" in chat.script.last_prompt


def test_timeout_ends_the_reading_of_images(monkeypatch):
    decoded, pixels = [], Image.pixels
    monkeypatch.setattr(Image, "pixels", lambda i: decoded.append(time.sleep(0.1)) or pixels(i))
    photos = [block(plain("teal", (width, 9))) for width in range(9, 29)]
    with pytest.raises(ModelTimeoutError):
        seeing().invoke([HumanMessage(photos)], timeout=0.1)
    assert len(decoded) <= 1
