"""Builds grammars in llguidance's dialect of Lark.

Its lexer is greedy and never goes back, so of two literals with a common prefix, one can block the
other. Literals are therefore written one character to a lexeme, which lets the parser choose.
Values follow the other safe rule: lexemes that can match the same text all end at the same place.
"""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

from langchain_localllm._runtime.sampling.grammar import IF_SURE
from langchain_localllm._runtime.vocabulary import any_of

from ..syntax import ID, INDEX

ANYTHING = "/(?s:.*)/"

_SLOTS = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}
_CHARACTER = re.compile(".", re.DOTALL)
# A JSON value's strings are whole lexemes, and so must be those of a literal that competes with it.
_JSON_LEXEME = re.compile(r'"[^"\\]*"|.', re.DOTALL)


def quoted(text: str) -> str:
    # JSON leaves DEL as it is, and llguidance's lexer refuses that.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def in_class(characters: Iterable[str]) -> str:
    """Return the characters escaped for use inside a regex character class."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in sorted(characters))


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(option or quoted('') for option in options))})"


def optional(expression: str) -> str:
    return f"({expression})?" if expression else ""


class Lark:
    def __init__(self, controls: Mapping[str, int], quotable: Iterable[str] = ()) -> None:
        """Start an empty grammar. Tokens in `controls` are written by id: no text matches them."""
        self.quotable = list(dict.fromkeys(quotable))
        """The texts that a `Quote` may come from. Without any, it is left to validation."""
        self._controls = controls
        self._control_pattern = re.compile(f"({any_of(controls).pattern})")
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._recursive: dict[Hashable, str] = {}
        self._unbuilt: list[tuple[str, Callable[[], str]]] = []

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        self._rules.append(f"{head}: {body or quoted('')}")

    def rule(self, body: str, attributes: str = "") -> str:
        """Return the name of a rule with this body, defining it on first use."""
        if (body, attributes) not in self._names:
            self._names[body, attributes] = name = self.new_name()
            self.define(name + attributes, body)
        return self._names[body, attributes]

    def widening(self, usual: str, wide: str) -> str:
        """Return a rule that is `usual`, or `wide` once the model is sure that it wants more."""
        return self.rule(f"{self.rule(usual)}{IF_SURE}{self.rule(wide)}")

    def recursive(self, key: Hashable, build: Callable[[], str]) -> str:
        """Return the rule for `key`. It is named before `build` runs, so it may contain itself."""
        if key not in self._recursive:
            self._recursive[key] = self.new_name()
            self._unbuilt.append((self._recursive[key], build))
            if len(self._unbuilt) == 1:  # A loop, since recursion could overflow the stack.
                for name, body in self._unbuilt:
                    self.define(name, body())
                self._unbuilt.clear()
        return self._recursive[key]

    def lazy(self, lexeme: str) -> str:
        """Return a rule that ends at its first match, and so wins over longer lexemes."""
        return self.rule(lexeme, "[lazy]")

    def literal(self, text: str, *, like_json: bool = False) -> str:
        """Match exactly `text`, as control tokens and one-character lexemes."""
        items = []
        for part in self._control_pattern.split(text):
            if part in self._controls:
                items.append(f"<[{self._controls[part]}]>")
            else:
                lexemes = (_JSON_LEXEME if like_json else _CHARACTER).findall(part)
                items += [_SLOTS.get(lexeme) or quoted(lexeme) for lexeme in lexemes]
        return " ".join(items)

    def until(self, closer: str) -> str:
        """Match any text and then `closer`, written as control tokens or as ordinary ones."""
        return self._ending_in(closer, ANYTHING)

    def one_of_until(self, lexemes: Iterable[str], closer: str) -> str:
        """Match one of `lexemes` and then `closer`, in a way that can compete with `until`."""
        return self._ending_in(closer, either(lexemes))

    def leading(self, opener: str) -> str:
        """Match `opener` after optional whitespace, in a lexeme that wins over free text."""
        return self._ending_in(opener, r"/\s*/")

    def parting_from(self, texts: Collection[str], banned: str, rest: str = "") -> str:
        """Match a prefix of one of `texts`, and then a character that continues none of them.

        That character is not in the class `banned`. `rest` is a pattern for what follows it.
        """
        followers: dict[str, set[str]] = {}
        for text in texts:
            for at, character in enumerate(text):
                followers.setdefault(text[:at], set()).add(character)
        return self.rule(
            either(
                f"{self._spelled(prefix)} /[^{banned}{in_class(others)}]{rest}/"
                for prefix, others in (followers or {"": set()}).items()
            )
        )

    def text_with(self, markers: str) -> str:
        """Match any text that may hold the control tokens in `markers`, up to the last such."""
        ids = sorted({self._controls[found] for found in self._control_pattern.findall(markers)})
        # One lexeme for each token, since the lexer assigns a token to only one that it matches.
        return f"({self.terminal(ANYTHING)} {either(f'<[{i}]>' for i in ids)})*" if ids else ""

    def ending_with(self, closer: str) -> str:
        """Match text that ends with `closer`. It is not lazy, so it must come last in a rule."""
        spelled = self.terminal(rf"{ANYTHING} {quoted(closer)} /\s*/")
        in_tokens = self._ending_in_tokens(closer, ANYTHING)
        return either([spelled, rf"{in_tokens} /\s+/?"]) if in_tokens else spelled

    def _spelled(self, text: str) -> str:
        return " ".join(map(quoted, text))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def _ending_in(self, marker: str, before: str) -> str:
        spelled = self.lazy(f"{before} {quoted(marker)}")
        return either([spelled, self._ending_in_tokens(marker, before) or spelled])

    def _ending_in_tokens(self, marker: str, before: str) -> str:
        head, *rest = self._control_pattern.split(marker)
        if not rest:
            return ""
        lead = self.terminal(f"{before} {quoted(head)}" if head else before)
        return f"{lead} {self.literal(''.join(rest))}"

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = name = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]
