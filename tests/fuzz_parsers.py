"""Looks for a reply that crashes a stream parser, or whose result depends on chunking: make fuzz"""

import sys

import atheris

with atheris.instrument_imports(include=["langchain_localllm"]):
    from langchain_localllm._chat.syntax import ATOM
    from langchain_localllm._runtime.output.stop_strings import StopStrings
    from tests.support import templates
    from tests.support.calls import HARD, TOOLS, as_written, format_of, parse_in_pieces
    from tests.unit.test_parser import FORMATS, outcome

_ODD = ["\\", "\\u", "\\ud800", "\0", "1e999", "NaN", "-", "[" * 400, "(" * 300, "9" * 5000, "None"]


def fragments_of(chat_format):
    syntax = format_of(chat_format).syntax
    whole = [chat_format.call_example, as_written(chat_format, ("send_note", HARD))]
    atoms = ATOM.findall(" ".join(whole))
    return whole, [*syntax.literals().split("\n"), *dict.fromkeys(atoms), *_ODD, " ", "\n"]


def distinct_formats():
    found = [*FORMATS.values(), *map(templates.chat_format, templates.NAMES)]
    return list({repr(format_of(one).syntax): one for one in found}.values())


CASES = [(one, *fragments_of(one)) for one in distinct_formats()]


def pieces_from(data, whole, fragments):
    pieces = []
    while data.remaining_bytes() and len(pieces) < 24:
        kind = data.ConsumeIntInRange(0, 4)
        if kind < 2:
            text = data.PickValueInList(whole)
            at = data.ConsumeIntInRange(0, len(text))
            pieces.append(text[at:] if kind else text[:at])
        else:
            pieces.append(
                data.PickValueInList(fragments) if kind < 4 else data.ConsumeUnicodeNoSurrogates(4)
            )
    return pieces


def shown(pieces, stops):
    matcher = StopStrings(stops)
    return "".join(matcher.feed(piece) for piece in pieces if not matcher.found) + matcher.flush()


def try_one(raw):
    data = atheris.FuzzedDataProvider(raw)
    chat_format, whole, fragments = data.PickValueInList(CASES)
    reasoning = format_of(chat_format).syntax.reasoning
    prompt = data.PickValueInList(["", "x", reasoning.open if reasoning else ""])
    cut, size = data.ConsumeBool(), data.ConsumeIntInRange(1, 9)
    pieces = pieces_from(data, whole, fragments)
    text = "".join(pieces)
    ways = [[text], pieces, [text[at : at + size] for at in range(0, len(text), size)]]
    stops = [piece[-9:] + "\n" for piece in pieces[:2]] + [text[-3:] or "x"]
    results = {
        repr(
            [outcome(parse_in_pieces(chat_format, way, TOOLS, prompt, cut=cut)), shown(way, stops)]
        )
        for way in ways
    }
    assert len(results) == 1, (chat_format, prompt, cut, size, pieces, results)


if __name__ == "__main__":
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
