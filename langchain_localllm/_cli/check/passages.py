"""The texts that logits are compared on.

Each reuses its own names and numbers, so that its next tokens depend on all that came before.
"""

from langchain_localllm._runtime.vocabulary import Vocabulary

PASSAGES = (
    "The ferry Marigold left Tornsby at 6:40 with 52 crates of pears, a piano and a vet called "
    "Ines Okafor. Fog held it outside the harbour for an hour, so the captain, Piet Halloran, "
    "served tea and told stories about his years on the ice. That evening the clerk wrote in his "
    "book that the ferry Marigold had left Tornsby at 6:40 with 52 crates of pears, a piano and a "
    "vet called Ines Okafor, and that Captain Piet Halloran had served tea in the fog. Then he "
    "locked the office, and walked home along the quay to feed his two cats.",
    "def total_weight(parcels, limit=75):\n    heavy = [parcel for parcel in parcels if "
    "parcel.grams > limit]\n    light = [parcel for parcel in parcels if parcel.grams <= limit]\n"
    "    print(len(heavy), 'heavy and', len(light), 'light parcels')\n    return sum(parcel.grams "
    "for parcel in heavy) + sum(parcel.grams for parcel in light)\n\n\ndef mean_weight(parcels):\n"
    "    return total_weight(parcels) / len(parcels)\n",
    "Mira keeps bees, Joaquin repairs clocks, and Wen teaches the cello. When a clock stops, the "
    "village calls Joaquin. For honey it goes to Mira, and for music to Wen. Last spring the three "
    "of them opened a shop together, where Mira sells honey, Joaquin sells clocks, and Wen plays.",
)
# Unequal, so that a batch has padding, and its sequences begin and end at different steps.
_LENGTHS = (104, 64, 40)


def tokenize_passages(vocabulary: Vocabulary) -> list[list[int]]:
    pairs = zip(PASSAGES, _LENGTHS, strict=True)
    return [vocabulary.encode_prompt(text)[:length] for text, length in pairs]
