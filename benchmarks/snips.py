"""Requests to a voice assistant, with the intent and the slots that crowd workers gave each.

The data is Snips' benchmark of June 2017 (CC0): Coucke et al., "Snips Voice Platform: an embedded
Spoken Language Understanding system for private-by-design voice interfaces", arXiv:1805.10190.
`SNIPS_DIR` is the folder `2017-06-custom-intent-engines` of github.com/sonos/nlu-benchmark.
Its training files are for tuning, and its validation files for reporting.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

INTENTS = {
    "AddToPlaylist": "add_to_playlist",
    "BookRestaurant": "book_restaurant",
    "GetWeather": "get_weather",
    "PlayMusic": "play_music",
    "RateBook": "rate_book",
    "SearchCreativeWork": "search_creative_work",
    "SearchScreeningEvent": "search_screening_event",
}
SLICES = {"tune": "train", "report": "validate"}


@dataclass(frozen=True)
class Utterance:
    text: str
    intent: str
    slots: dict[str, str]


def utterances(name, part, count):
    """Return the first `count` utterances of one intent, or with None all of them."""
    [file] = Path(os.environ["SNIPS_DIR"]).rglob(f"{SLICES[part]}_{name}.json")
    rows = json.loads(file.read_text("utf-8", "replace"))[name][:count]
    return [
        Utterance(
            "".join(run["text"] for run in row["data"]).strip(),
            INTENTS[name],
            {run["entity"]: run["text"].strip() for run in row["data"] if "entity" in run},
        )
        for row in rows
    ]
