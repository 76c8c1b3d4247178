"""Money, sizes, durations and text, as people type and read them."""

import math
import random

import msgspec
import pytest

from tycoon_core.errors import InvalidInput
from tycoon_core.money import MAX_CREDITS, MICROS, format_credits, to_credits, to_micros
from tycoon_core.text import OsText, pack_text, printable, text_bytes
from tycoon_core.units import format_duration, format_size, parse_duration, parse_number, parse_size


def test_every_amount_survives_the_trip_through_credits():
    rng, most = random.Random(1), MAX_CREDITS * MICROS
    for micros in [0, 1, most - 1, most, *(rng.randrange(10 ** rng.randint(1, 15)) for _ in range(5000))]:
        assert to_micros(to_credits(micros), "amount") == micros


@pytest.mark.parametrize("credits", [-1, -1e-9, 1e-9, math.nan, math.inf, 1e300, 10**400, True, "5", None])
def test_senseless_amount_is_refused_by_name(credits):
    with pytest.raises(InvalidInput, match="budget"):
        to_micros(credits, "budget")


@pytest.mark.parametrize(
    ("credits", "shown"),
    [
        (0, "0.00"),
        (1234.5, "1,234.50"),
        (0.5, "0.50"),
        (0.01234, "0.0123"),
        (1e-6, "0.000001"),
        (-2, "-2.00"),
    ],
)
def test_small_amounts_are_shown_with_enough_digits(credits, shown):
    assert format_credits(credits) == shown


@pytest.mark.parametrize("text", ["24GB", "24G", "24 GiB", "24g", " 24gb ", "24576M", "24.0G"])
def test_usual_spellings_of_a_size_agree(text):
    assert parse_size(text) == 24 * 1024**3
    assert format_size(parse_size(text)) == "24 GiB"


@pytest.mark.parametrize(
    "text", ["", "24", "G", "-1G", "nanG", "infG", "1e9G", "1,5G", "24X", "9" * 400 + "G"]
)
def test_size_without_a_plain_number_and_a_unit_is_refused(text):
    with pytest.raises(InvalidInput, match="unit"):
        parse_size(text)


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1h 30m", "1.5H", "90 minutes", "5400s", "01:30:00", "0-1:30:00"]
)
def test_usual_spellings_of_a_duration_agree(text):
    assert parse_duration(text) == 5400
    assert format_duration(parse_duration(text)) == "1h30m"


@pytest.mark.parametrize(
    "text",
    ["", "60", "1h30", "1:30", "-5m", "nan", "inf s", "1e3s", "1.2.3h", "5ms", "1:99:00", "9" * 400 + "s"],
)
def test_bare_or_ambiguous_duration_is_refused_asking_for_a_unit(text):
    with pytest.raises(InvalidInput, match="unit"):
        parse_duration(text)


def test_shown_duration_can_be_typed_back():
    rng = random.Random(2)
    for seconds in (rng.randrange(10 ** rng.randint(1, 8)) for _ in range(500)):
        assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize("text", ["", "1,500", "5 credits"])
def test_number_with_a_comma_or_unit_is_refused(text):
    with pytest.raises(InvalidInput, match="bid"):
        parse_number(text, "bid")


@pytest.mark.parametrize("wire", [msgspec.json, msgspec.msgpack])
def test_any_bytes_survive_the_wire(wire):
    rng = random.Random(3)
    for data in [b"", "é 日本".encode(), b"\xed\xa0\x80", *(rng.randbytes(4) for _ in range(300))]:
        assert text_bytes(wire.decode(wire.encode(pack_text(data)), type=OsText)) == data


def test_control_characters_are_spelt_out_and_other_text_is_kept():
    assert printable("é 日本\n\x1b[2J\u202e") == r"é 日本\n\x1b[2J\u202e"
    assert printable(pack_text(b"a\xff\r")) == r"a\xff\r"
