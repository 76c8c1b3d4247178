"""Sound input with a few faults in it, which reaches further into a parser than noise does."""

import math
import re

import msgspec
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

WORDS = [
    *(bytes([byte]) for byte in b"\0\n\r\t \"'\\,;:.-+%=!<>()[]{}|#/@*0\x7f\x80\x91\xc1\xdd\xff"),
    *(word.encode() for word in ("\u00b2", "\u0663", "\u0130", "\u2028", "\ufeff", "\U0001f600")),
    *b"nan inf -inf -1 0 1e999 1e-320 0.0 99999999999999999999 18446744073709551616 true null".split(),
    *(b"[]", b"{}", b'""', b"[[1]]", b"{a=1}", b"1979-05-27", b"07:32:00", b"0001-01-01T00:00:00"),
    *(b"9999-12-31T23:59:59-23:59", b"\\ud800", b"\\u0000", b"\xed\xa0\x80"),
    *(b"9" * 400, b"9" * 5000, b"[" * 2000, b"\x91" * 2000, b"a." * 2000),
]
NUMBERS = [0, 1, -1, 2, 65536, 1 << 32, 1 << 53, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63)]
FLOATS = [math.nan, math.inf, -math.inf, 1e308, -1e308, 5e-324, 1e-300, 1e-9, -0.5, 1e15, 1e18]
TEXTS = ["", " ", "\0", "a\nb", "\x1b[2J", "x" * 5000, "9" * 5000, "\u0130", "../..", "HOST", "*", "{}"]
OTHERS = [None, True, [], {}, b"", b"\xff", [[]], [None], {"": {}}]
_PIECE = re.compile(rb"[\w.]+|.", re.DOTALL)
_PLACES = st.integers(0, 1 << 16)


def _edited(sample, edits):
    pieces = _PIECE.findall(sample)
    for place, removed, new in edits:
        at = place % (len(pieces) + 1)
        pieces[at : at + removed] = [pieces[new % len(pieces)] if isinstance(new, int) else new]
    return b"".join(pieces)


def edited(samples):
    """Bytes, with some words replaced, repeated, added or removed."""
    new = st.sampled_from(WORDS) | _PLACES | st.binary(max_size=3)
    edits = st.lists(st.tuples(_PLACES, st.sampled_from([1, 0, 3]), new), min_size=1, max_size=4)
    return st.builds(_edited, st.sampled_from(samples), edits)


def _slots(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _slots(tree[key])


def with_faults(message, faults):
    """The msgpack of a message, mostly with values of the right type but out of all reason."""
    tree = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    slots = list(_slots(tree))
    for place, choice in faults:
        holder, key = slots[place % len(slots)]
        fitting = {int: NUMBERS, float: FLOATS + NUMBERS, str: TEXTS}.get(type(holder[key]))
        values = fitting if fitting and choice % 5 else NUMBERS + FLOATS + TEXTS + OTHERS
        holder[key] = values[choice // 5 % len(values)]
    return msgspec.msgpack.encode(tree)


FAULTS = st.lists(st.tuples(_PLACES, _PLACES), max_size=3)


def run(check, inputs, examples, seed_number=1):
    """The same inputs for the same seed, however slow the machine is."""

    @seed(seed_number)
    @settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(inputs)
    def each(data):
        check(data)

    each()


def damaged(target):
    """Inputs for a target."""
    if not target.is_msgpack:
        return edited(target.samples)
    trees = st.sampled_from([msgspec.msgpack.decode(sample) for sample in target.samples])
    return st.builds(with_faults, trees, FAULTS) | edited(target.samples)
