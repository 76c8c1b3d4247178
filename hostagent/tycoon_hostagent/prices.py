"""The host's price, minute by minute, for a week. A minute in which it was free takes no room."""

import msgspec

from tycoon_core.messages.hosts import PRICE_HISTORY_S, PricePoint
from tycoon_core.money import HOUR_S, to_credits

_MINUTE_S = 60


class PriceHour(msgspec.Struct):
    """For each minute, by its start: the price summed over the seconds for which it held, and its peak."""

    start: int
    minutes: dict[int, tuple[float, float]] = {}


class PriceHistory:
    def __init__(self, hours: list[PriceHour]) -> None:
        self._hours = {hour.start: hour for hour in hours}

    def add(self, now: float, price_micros: float, held_s: float) -> PriceHour:
        """Returns the hour that has changed."""
        start, minute = int(now - now % HOUR_S), int(now - now % _MINUTE_S)
        hour = self._hours.setdefault(start, PriceHour(start))
        total, peak = hour.minutes.get(minute, (0.0, 0.0))
        hour.minutes[minute] = (total + price_micros * held_s, max(peak, price_micros))
        return hour

    def prune(self, now: float) -> list[PriceHour]:
        """Remove and return the hours that are too old, or that a wrong clock put in the future."""
        stale = [start for start in self._hours if not -HOUR_S < now - start < PRICE_HISTORY_S + HOUR_S]
        return [self._hours.pop(start) for start in stale]

    def points(self, now: float, since_s: float) -> list[PricePoint]:
        return [
            PricePoint(minute, to_credits(min(peak, total / min(now - minute, _MINUTE_S))), to_credits(peak))
            for _, hour in sorted(self._hours.items())
            for minute, (total, peak) in sorted(hour.minutes.items())
            if now - since_s - _MINUTE_S < minute < now
        ]
