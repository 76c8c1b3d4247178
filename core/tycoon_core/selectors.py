"""Which hosts a job accepts, prefers and spreads over: Kubernetes' label selectors, plus comparisons.

Whatever parses can be matched against any labels without raising. Parsing lowers the case of keys and
values, so the labels must be in lower case too.
"""

import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tycoon_core.errors import InvalidInput
from tycoon_core.faults import check_length, fault_at
from tycoon_core.units import parse_size

MAX_SELECTOR_CHARS = 4096
MAX_REQUIREMENTS = 64
MAX_PREFERENCES = 16
MAX_WEIGHT = 100
MAX_SPREAD = 1_000_000
MAX_LABEL_CHARS = 63
FEATURE = "feature"
"""As a key, it stands for all that Slurm would call a host's features."""
_FEATURE_KEYS = (FEATURE, "gpu.model", "cpu.vendor", "arch", "os")
LABEL_WORD = r"[A-Za-z0-9][A-Za-z0-9_./-]*"

_TOKEN = rf"({LABEL_WORD})|=[<>=]?|[<>!]=|<>|&&|\|\||\S"
_SIZE_KEYS = ("mem", "gpu.mem")
_VERSION_ENDINGS = ("version", "driver")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
_EXAMPLE = "Write it like arch=x86_64,cores>=8,gpu.model in (a100,h100)."
_SLIPS = {
    slip: hint
    for slips, hint in {
        "=>": "Write >= instead of =>.",
        "=<": "Write <= instead of =<.",
        "<>": "Write != instead of <>.",
        ":": "Write KEY=VALUE.",
        "&& & and ;": "Join requirements with a comma, which means AND.",
        "|| | or": "For alternatives write KEY in (A,B).",
        "not": "Write KEY notin (A,B) to rule out values, or !KEY to rule out a label.",
        "' \" \u2018 \u2019 \u201c \u201d": "Leave out the quotes around a key or value.",
        "[ ] { }": "A list goes in round brackets: KEY in (A,B).",
        "* ?": "There are no wildcards: list the values, as in KEY in (A,B), or write KEY alone for any.",
    }.items()
    for slip in slips.split()
}


class _Quantity(NamedTuple):
    """The ways in which a value can be read. Two values compare only in a way that they share."""

    size_bytes: int | None = None
    number: float | None = None
    version: tuple[int, ...] | None = None


@lru_cache(maxsize=4096)
def _quantity(value: str) -> _Quantity:
    parts = value.split(".")
    if all(part.isdecimal() for part in parts):
        version = [int(part) for part in parts]
        while version and not version[-1]:  # 6.8 and 6.8.0 are the same version.
            version.pop()
        return _Quantity(number=float(value) if len(parts) <= 2 else None, version=tuple(version))
    try:
        return _Quantity(size_bytes=parse_size(value))
    except InvalidInput:
        return _Quantity()


def _has_feature(labels: Mapping[str, str], name: str) -> bool:
    is_flag = any(labels.get(key, "false") != "false" for key in (name, f"cpu.{name}"))
    return is_flag or name in map(labels.get, _FEATURE_KEYS)


class Requirement(NamedTuple):
    key: str
    relation: str
    """`=`, `!=`, `in`, `notin`, a comparison, `!` for a key that is missing or "" for one that is there."""
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        label = labels.get(self.key)
        if self.key == FEATURE:
            label = next((name for name in self.values if _has_feature(labels, name)), label)
        if self.relation in ("=", "in"):
            return label in self.values
        if self.relation in ("!=", "notin"):
            return label not in self.values
        if self.relation in ("", "!"):
            return (label is None) == bool(self.relation)
        if label is None:
            return False
        compare, has, wanted = _COMPARISONS[self.relation], _quantity(label), _quantity(self.values[0])
        if has.size_bytes is not None and wanted.size_bytes is not None:
            return compare(has.size_bytes, wanted.size_bytes)
        if has.number is not None and wanted.number is not None and not self.key.endswith(_VERSION_ENDINGS):
            return compare(has.number, wanted.number)
        return has.version is not None and wanted.version is not None and compare(has.version, wanted.version)

    def __str__(self) -> str:
        if self.relation in ("in", "notin"):
            return f"{self.key} {self.relation} ({','.join(self.values)})"
        return f"{self.key}{self.relation}{self.values[0]}" if self.values else f"{self.relation}{self.key}"


class Preference(NamedTuple):
    weight: int
    requirements: tuple[Requirement, ...]


class Spread(NamedTuple):
    key: str
    most: int


class _Token(NamedTuple):
    text: str
    start: int
    is_word: bool


class _Parser:
    def __init__(self, what: str, text: str, example: str) -> None:
        check_length(what, text, MAX_SELECTOR_CHARS, code="bad_selector")
        self._what, self._text, self._example = what, text, example
        self._tokens = [
            _Token(match[0].lower(), match.start(), bool(match[1])) for match in re.finditer(_TOKEN, text)
        ]
        self._end = _Token("", len(text), False)
        self._at = 0

    def peek(self, ahead: int = 0) -> _Token:
        at = self._at + ahead
        return self._tokens[at] if 0 <= at < len(self._tokens) else self._end

    def take(self, *choices: str) -> str:
        text = self.peek().text
        if text not in choices:
            return ""
        self._at += 1
        return text

    def fault(self, token: _Token, problem: str, hint: str = "") -> InvalidInput:
        return fault_at(
            self._what, self._text, token.start, problem, hint or self._example, code="bad_selector"
        )

    def missing(self, wanted: str, hint: str = "") -> InvalidInput:
        found, before = self.peek(), self.peek(-1)
        if not found.text:
            return self.fault(found, f"{wanted} is missing", hint)
        # `not gpu` and `a, and b` go wrong only one word after the slip, which passed for a key.
        hint = _SLIPS.get(found.text) or (before.is_word and _SLIPS.get(before.text)) or hint
        return self.fault(found, f"{wanted} should come here, not {found.text[:MAX_LABEL_CHARS]!r}", hint)

    def word(self, wanted: str, hint: str = "") -> str:
        token = self.peek()
        if not token.is_word:
            raise self.missing(wanted, hint)
        if len(token.text) > MAX_LABEL_CHARS:
            raise self.fault(token, f"a key or value has at most {MAX_LABEL_CHARS} characters")
        return self.take(token.text)

    def whole_number(self, name: str, most: int) -> int:
        token = self.peek()
        if not (token.is_word and token.text.isdecimal() and 1 <= int(token.text) <= most):
            raise self.fault(token, f"{name} must be a whole number from 1 to {most:,}")
        return int(self.take(token.text))

    def requirements(self, *ends: str) -> tuple[Requirement, ...]:
        found = [self._requirement()]
        while self.take(","):
            if self.peek().text in ends:
                raise self.missing("a requirement", "Remove the last comma.")
            if len(found) == MAX_REQUIREMENTS:
                raise self.fault(self.peek(), f"there are more than {MAX_REQUIREMENTS} requirements")
            found.append(self._requirement())
        if self.peek().text not in ends:
            hint = "Put a comma between requirements. No key or value has a space in it."
            raise self.missing("a comma", hint if self.peek().is_word else "")
        return tuple(dict.fromkeys(found))

    def _requirement(self) -> Requirement:
        if self.take("!"):
            key = self.word("a key")
            if self.peek().text in ("=", "==", "in"):
                raise self.fault(
                    self.peek(), "!KEY takes no value", f"Write {key}!=VALUE or {key} notin (A,B)."
                )
            return Requirement(key, "!")
        key = self.word("a key")
        if relation := self.take("in", "notin"):
            return Requirement(key, relation, self._list(key))
        if relation := self.take("=", "==", "!=", *_COMPARISONS):
            if self.peek().text == "(":
                raise self.missing("a value", f"For a list write {key} in (A,B) or {key} notin (A,B).")
            value = self._value(key, "a value", compared=relation in _COMPARISONS)
            return Requirement(key, relation.replace("==", "="), (value,))
        if self.peek().text not in ("", ",", ";"):
            raise self.missing("an operator or a comma")
        return Requirement(key, "")

    def _list(self, key: str) -> tuple[str, ...]:
        if not self.take("("):
            raise self.missing("a list in ( )", f"Write it like {key} in (A,B).")
        values = {self._value(key, "a value")}
        while not self.take(")"):
            if not self.take(","):
                raise self.missing("a comma or )")
            if self.peek().text != ")":
                values.add(self._value(key, "a value or )"))
        return tuple(sorted(values))

    def _value(self, key: str, wanted: str, *, compared: bool = False) -> str:
        token, value = self.peek(), self.word(wanted)
        unit = self.peek().text
        ends_here = self.peek(1).text in ("", ",", ";", ")")
        if ends_here and unit.isalpha() and _quantity(value + unit).size_bytes is not None:  # `64 GiB`
            value += self.take(unit)
        quantity = _quantity(value)
        if key in _SIZE_KEYS and quantity.size_bytes is None:
            example = value if quantity.number else "64"
            raise self.fault(token, f"{key} needs a size with a unit", f"Write it like {key}>={example}G.")
        if compared and key.endswith(_VERSION_ENDINGS) and quantity.version is None:
            raise self.fault(token, f"{value!r} is not a version", f"Write it like {key}>=12.4.")
        if compared and quantity == _Quantity():
            raise self.fault(
                token,
                f"{value!r} is not a number, a size or a version",
                f"To choose among names write {key} in (A,B).",
            )
        return value


@lru_cache(maxsize=1024)
def parse_selector(text: str) -> tuple[Requirement, ...]:
    """The requirements in `arch=x86_64,mem>=64G,gpu.model in (a100,h100)`. A host must meet them all."""
    parser = _Parser("selector", text, _EXAMPLE)
    return parser.requirements("") if parser.peek().text else ()


@lru_cache(maxsize=1024)
def parse_preferences(text: str) -> tuple[Preference, ...]:
    """The weighted selectors in `80:gpu.model=a100,cores>8; rack=r1`."""
    parser = _Parser("preference", text, "Write it like 80:gpu.model=a100,cores>8; 20:rack=r1.")
    found: list[Preference] = []
    while parser.peek().text:
        if len(found) == MAX_PREFERENCES:
            raise parser.fault(parser.peek(), f"there are more than {MAX_PREFERENCES} preferences")
        weight = MAX_WEIGHT
        if parser.peek(1).text == ":":
            weight = parser.whole_number("the weight before a colon", MAX_WEIGHT)
            parser.take(":")
        found.append(Preference(weight, parser.requirements("", ";")))
        parser.take(";")
    return tuple(found)


@lru_cache(maxsize=1024)
def parse_spread(text: str) -> Spread:
    """`rack=2` allows two tasks for each value of the label `rack`; `rack` alone allows one."""
    example = "Write it like rack, or rack=2 for at most two tasks in each."
    parser = _Parser("spread", text, example)
    key = parser.word("a key")
    most = parser.whole_number("the count", MAX_SPREAD) if parser.take("=") else 1
    if parser.peek().text:
        raise parser.fault(parser.peek(), "a spread is one key and at most one count")
    return Spread(key, most)
