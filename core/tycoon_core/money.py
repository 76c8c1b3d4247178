"""Money is whole micro-credits in ints. Credits as floats exist only at the edge that people use.

Every amount up to MAX_CREDITS survives the trip through a float exactly.
"""

from tycoon_core.errors import InvalidInput

MICROS = 1_000_000
MAX_CREDITS = 1_000_000_000
HOUR_S = 3600


def to_micros(credits: float, what: str) -> int:
    """Convert an amount or a rate that came from outside, refusing what no one could mean."""
    if isinstance(credits, bool) or not isinstance(credits, (int, float)) or not 0 <= credits <= MAX_CREDITS:
        raise InvalidInput(f"The {what} must be a number from 0 to {MAX_CREDITS:,} credits, not {credits!r}.")
    micros = round(credits * MICROS)
    if credits and not micros:
        raise InvalidInput(f"The {what} {credits!r} is below the smallest amount, 0.000001 credits.")
    return micros


def to_credits(micros: float) -> float:
    return round(micros) / MICROS


def format_credits(credits: float) -> str:
    """Two decimals, or as many as it takes to show three digits of a small amount."""
    decimals = 2
    while decimals < 6 and 0 < abs(credits) < 10 ** (2 - decimals):
        decimals += 1
    whole, _, fraction = f"{credits:,.{decimals}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"
