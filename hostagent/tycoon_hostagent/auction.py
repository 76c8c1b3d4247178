"""One host's auction over time: what each job gets, the kernel weight that gives it, and what it owes.

Charges are worked out afterwards. Each stretch between bid changes is cleared again with the demand that
was really measured, so a job that turns out to be asleep has never raised the price.
"""

from dataclasses import dataclass
from functools import partial

from tycoon_core import market
from tycoon_core.money import HOUR_S
from tycoon_hostagent.fairness import clamp, is_rationed, lag_changes

_HEADROOM = 16
"""The most weight for each CPU asked for. More would cost other jobs their part of the kernel's range."""
_MEMORY_S = 0.5
"""How much of a job's share can be carried over, as lag or as billing, to even out scheduling noise."""
_SURE_WEIGHT = 4
"""For each guaranteed core of a job that wants no more."""
_STOPPING_WEIGHT = 0.25
"""A job needs some CPU even to die."""


@dataclass
class Bidder:
    """Bids are micro-credits per hour. Demand is what the job tries to use, even beyond what it asked for."""

    cpus: float
    demand: float
    bid: float = 0.0
    stopping: bool = False
    array: int | None = None
    floor_cores: float = 0.0

    paid_cores: float = 0.0
    cores: float = 0.0
    """What it paid for, and its part of what nobody did."""
    weight: float = 0.0
    lag_core_s: float = 0.0
    unused_micros: float = 0.0
    """Share that was won but not used, or if negative, use beyond the share."""
    fraction_micros: float = 0.0

    @property
    def wanted(self) -> float:
        return min(self.cpus, self.demand)

    def speed(self, used_cores: float) -> float:
        """The part of the time that counts as full speed. Sleep does; waiting for a core does not."""
        return 1 - max(0.0, self.wanted - used_cores) / max(self.wanted, min(self.cpus, 1))


class Auctioneer:
    """After changing `bidders`, call `clear`. Before removing one, call `settle`."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.bidders: dict[int, Bidder] = {}
        self.price_micros = 0.0
        self._stretches: list[tuple[float, dict[int, float]]] = []

    def clear(self, now: float) -> None:
        bids = {job: bidder.bid for job, bidder in self.bidders.items()}
        if not self._stretches or self._stretches[-1][1] != bids:
            self._stretches.append((now, bids))
        bidders = list(self.bidders.values())
        self.price_micros, paid, cores = self._allot(bids)
        for bidder, paid_share, share in zip(bidders, paid, cores, strict=True):
            bidder.paid_cores, bidder.cores = paid_share, share
        self._weigh(bidders)

    def settle(self, now: float, used_core_s: dict[int, float]) -> dict[int, int]:
        """What each job owes, in micro-credits, for the time since the last call."""
        entitled, worth, elapsed = (dict.fromkeys(self.bidders, 0.0) for _ in range(3))
        ends = [start for start, _ in self._stretches[1:]] + [now]
        for (start, bids), end in zip(self._stretches, ends, strict=False):
            price, _, cores = self._allot(bids)
            for job, share in zip(bids, cores, strict=True):
                elapsed[job] += end - start
                entitled[job] += share * (end - start)
                worth[job] += min(price * share, bids[job]) * (end - start) / HOUR_S
        self._stretches.clear()
        lags = lag_changes(list(entitled.values()), [used_core_s[job] for job in entitled])
        owed = {}
        for (job, bidder), lag in zip(self.bidders.items(), lags, strict=True):
            carried = _MEMORY_S / elapsed[job] if elapsed[job] else 0.0
            bidder.lag_core_s = clamp(bidder.lag_core_s + lag, entitled[job] * carried)
            used_micros = worth[job] * used_core_s[job] / entitled[job] if entitled[job] else 0.0
            owed[job] = _bill(bidder, worth[job], used_micros, worth[job] * carried)
        return owed

    def _allot(self, bids: dict[int, float]) -> tuple[float, list[float], list[float]]:
        bidders = [self.bidders[job] for job in bids]
        caps = market.pool_caps(self.capacity, [b.wanted for b in bidders], [b.array for b in bidders])
        floors = [bidder.floor_cores for bidder in bidders]
        clear = partial(market.clear_above, floors) if any(floors) else market.clear
        price, paid = clear(self.capacity, list(bids.values()), caps)
        if price:
            return price, paid, paid
        return price, paid, market.share_leftovers(self.capacity, paid, [bidder.demand for bidder in bidders])

    def _weigh(self, bidders: list[Bidder]) -> None:
        """A job that is held back weighs its share. Any other weighs what its bid would buy, so that it
        has that share the moment it wakes, before any meter has noticed.
        """
        rationed = [is_rationed(bidder.cores, bidder.demand) for bidder in bidders]
        scarce = any(rationed)
        per_cpu = [bidder.bid / bidder.cpus for bidder in bidders if bidder.bid] or [1.0]
        # On a free host there is no price to divide by, so take one that puts the bids within range.
        price = self.price_micros or (min(per_cpu) / 4 if scarce else max(per_cpu) / _HEADROOM)
        for bidder, held_back in zip(bidders, rationed, strict=True):
            if held_back or not bidder.bid:
                weight = bidder.cores if scarce else 0.0
            else:
                weight = min(bidder.bid / price, _HEADROOM * bidder.cpus)
            if bidder.floor_cores and not held_back:
                weight = max(weight, _SURE_WEIGHT * bidder.floor_cores)
            if bidder.cores:
                weight *= 2 ** clamp(bidder.lag_core_s / (bidder.cores * _MEMORY_S), 1)
            bidder.weight = max(weight, _STOPPING_WEIGHT) if bidder.stopping else weight


def _bill(bidder: Bidder, won_micros: float, used_micros: float, carry_micros: float) -> int:
    """In total a job pays for no more than it won and no more than it used; fractions wait their turn."""
    won_micros += max(bidder.unused_micros, 0)
    used_micros += max(-bidder.unused_micros, 0)
    bidder.unused_micros = clamp(won_micros - used_micros, carry_micros)
    whole, bidder.fraction_micros = divmod(bidder.fraction_micros + min(won_micros, used_micros), 1)
    return int(whole)
