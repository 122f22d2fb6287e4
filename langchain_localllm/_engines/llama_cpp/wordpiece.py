"""BERT's own tokenizer over the WordPiece vocabulary of a GGUF file.

llama.cpp's differs from the one that these models were trained with. It keeps only the first letter
of a Korean syllable, and strips the vowel signs of Indic scripts as if they were accents.
Normalising a text beforehand cannot bring those signs back.
"""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

import llama_cpp as lib
from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from .native import Weights

_WORD_START = "\u2581"
_BERT_UNKNOWN_ID = 100


class WordPieceTokenizer:
    def __init__(self, weights: Weights, metadata: Mapping[str, Any]) -> None:
        controls, added, _ = weights.token_kinds()
        names = [_checkpoint_name(weights, token) for token in range(weights.n_vocab)]
        unknown = metadata.get("tokenizer.ggml.unknown_token_id", _BERT_UNKNOWN_ID)
        ids = {name: t for t, name in enumerate(names) if t not in controls or t == unknown}
        # Older files do not record it. Only a cased vocabulary has the capital letters.
        is_cased = ids.keys() >= set(ascii_uppercase)
        lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", not is_cased)
        self._tokenizer = Tokenizer(WordPiece(ids, unk_token=names[unknown]))
        self._tokenizer.normalizer = BertNormalizer(
            lowercase=lowercase,
            strip_accents=metadata.get("tokenizer.ggml.normalizer.strip_accents", lowercase),
        )
        self._tokenizer.pre_tokenizer = BertPreTokenizer()
        self._tokenizer.add_tokens([names[token] for token in sorted(added)])

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text in which nothing is a control token, with none added."""
        return list(self._tokenizer.encode(text).ids)


def _checkpoint_name(weights: Weights, token: int) -> str:
    """Return a token's text as in the checkpoint, where "##" marks pieces inside a word."""
    text = str(lib.llama_vocab_get_text(weights.vocab, token).decode(errors="replace"))
    return text[1:] if text.startswith(_WORD_START) and len(text) > 1 else f"##{text}"
