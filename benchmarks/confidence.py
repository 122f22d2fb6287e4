"""How well `field_confidence` tells right fields from wrong: python -m benchmarks.confidence"""

import argparse
import re

from benchmarks.snips import SLICES, utterances
from langchain_localllm import load_chat_model
from tests.support.models import NATIVE_TOOLS, gguf

FIELDS = {
    "AddToPlaylist": {"artist": str, "playlist": str},
    "BookRestaurant": {"restaurant_type": str, "party_size_number": int},
    "GetWeather": {"city": str, "timeRange": str},
    "PlayMusic": {"artist": str, "service": str},
    "RateBook": {"object_name": str, "rating_value": int, "best_rating": int},
    "SearchScreeningEvent": {"movie_name": str, "location_name": str},
}
NUMBERS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905


def plain(value):
    """A value without case or punctuation, and with numbers as digits."""
    words = re.findall(r"\w+", str(value).lower())
    return [str(NUMBERS.index(word)) if word in NUMBERS else word for word in words]


def judged_fields(chat, intent, part, count):
    """(confidence, is right) for each field of the first utterances that have all of them."""
    fields = FIELDS[intent]
    cases = [one for one in utterances(intent, part, None) if one.slots.keys() >= fields.keys()]
    types = {
        name: {"type": "integer" if kind is int else "string"} for name, kind in fields.items()
    }
    schema = {"title": intent, "type": "object", "properties": types, "required": list(fields)}
    extract = chat.with_structured_output(schema, include_raw=True, field_confidence=True)
    results = extract.batch([one.text for one in cases[:count]], {"max_concurrency": 16})
    for case, result in zip(cases[:count], results, strict=True):
        confidence = result["raw"].response_metadata["confidence"]
        for name, value in (result["parsed"] or {}).items():
            yield confidence[f"/{name}"], plain(value) == plain(case.slots[name])


def area_under_roc(fields):
    """The chance that a right field has a higher confidence than a wrong one."""
    right, wrong = ([c for c, is_right in fields if is_right == side] for side in (True, False))
    return sum((r > w) + (r == w) / 2 for r in right for w in wrong) / (len(right) * len(wrong))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as Q8_0")
    parser.add_argument("--slice", choices=SLICES, default="report")
    parser.add_argument("--per-intent", type=int, default=18)
    args = parser.parse_args()
    with load_chat_model(gguf(args.repo), temperature=0, max_tokens=80, reasoning=False) as chat:
        found = [
            f for name in FIELDS for f in judged_fields(chat, name, args.slice, args.per_intent)
        ]
    found.sort(key=lambda field: -field[0])
    half = len(found) // 2
    for name, part in (("All", found), ("Surest half", found[:half]), ("The rest", found[half:])):
        print(f"| {name} | {sum(is_right for _, is_right in part)} of {len(part)} |")
    print(f"Median confidence {found[half][0]:.2f}; area under ROC {area_under_roc(found):.3f}")


if __name__ == "__main__":
    main()
