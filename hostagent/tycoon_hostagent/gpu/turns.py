"""One card's time: who may launch kernels now, and what each job owes.

The market's rule gives each job a share, and its lag is the card time that it is behind that share. Time is
first put down to whoever was free to run, and corrected once the card has been sampled; so kernels that ran
on after a pause become debt. A job is paused only for others that keep at least half of the card busy,
and an array's tasks never for each other alone.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tycoon_core import market
from tycoon_core.money import HOUR_S
from tycoon_hostagent.fairness import clamp, is_rationed, lag_changes
from tycoon_hostagent.gpu.appetite import Appetite

TURN_S = 0.25
"""The shortest turn. Equal bids alternate at twice this; a job with 3/4 of the card keeps it 4 times this."""
MAX_LAG_S = 5.0
"""Debt has to cover a deep queue of kernels, which can hold seconds of work."""
_LIGHT = 0.5
_GAPPY = 0.85
"""Below this load, a job that is not ahead runs beside the holder of the turn."""
_SAMPLES_A_TURN = 1.25
"""Turns shorter than a sample could not be told apart, so a card that is sampled slowly gets longer ones."""
_SMOOTHING_S = 3.0
_RETRY_S = 5.0


@dataclass
class Bill:
    """In all, a job pays for no more than it won and no more than it used."""

    won_micros: float = 0.0
    used_micros: float = 0.0
    owed_micros: float = 0.0

    def add(self, won_micros: float, used_micros: float, carry_micros: float) -> None:
        won_micros += self.won_micros
        used_micros += self.used_micros
        due = min(won_micros, used_micros)
        self.owed_micros += due
        self.won_micros = min(won_micros - due, carry_micros)
        self.used_micros = min(used_micros - due, carry_micros)

    def collect(self) -> int:
        whole, self.owed_micros = divmod(self.owed_micros, 1)
        return int(whole)


@dataclass
class Player:
    """A job on the card. Its bid is in micro-credits per hour."""

    bid: float = 0.0
    pausable: bool = True
    array: int | None = None
    paused: bool = False
    share: float = 0.0
    measured: float = 0.0
    lag_s: float = 0.0
    appetite: Appetite = field(default_factory=Appetite)
    bill: Bill = field(default_factory=Bill)

    @property
    def demand(self) -> float:
        return self.appetite.demand

    @property
    def takes_turns(self) -> bool:
        """A light job that wins all it wants would leave the card idle in a turn, so it runs alongside."""
        return self.pausable and (self.demand > _LIGHT or is_rationed(self.share, self.demand))


class Unplaced(NamedTuple):
    """The part of the time taken by players that cannot be told apart, and how many processes lately ran."""

    busy: float = 0.0
    processes: float = math.inf


class _Stretch(NamedTuple):
    start: float
    price: float
    shares: dict[str, float]
    free: frozenset[str]


class Turns:
    """Change `players` at will, then `decide`. Every moment must be covered by `observe` or `forget`."""

    def __init__(self) -> None:
        self.players: dict[str, Player] = {}
        self.price_micros = 0.0
        self.busy = 0.0
        self._sample_s = 0.0
        self._unsampled: deque[_Stretch] = deque()

    def decide(self, now: float) -> None:
        """Clear the market and set each player's `share` and `paused`."""
        players = list(self.players.values())
        caps = market.pool_caps(1, [p.demand for p in players], [p.array for p in players])
        self.price_micros, shares = market.clear(1, [p.bid for p in players], caps)
        for player, share in zip(players, shares, strict=True):
            player.share = share
        self._choose(self._presumed_lags(now))
        stretch = _Stretch(
            now,
            self.price_micros,
            dict(zip(self.players, shares, strict=True)),
            frozenset(name for name, player in self.players.items() if not player.paused),
        )
        if not self._unsampled or self._unsampled[-1][1:] != stretch[1:]:
            self._unsampled.append(stretch)

    def observe(self, until: float, busy: float, used: Mapping[str, float], unplaced: Unplaced) -> None:
        """The parts of the time since the last sample in which kernels ran: anyone's, and each player's."""
        stretches = self._stretches(until)
        if not (span_s := sum(length_s for _, length_s in stretches)):
            return
        for _ in stretches[1:]:
            self._unsampled.popleft()
        self._unsampled[0] = self._unsampled[0]._replace(start=until)
        free_s = {name: sum(s for at, s in stretches if name in at.free) for name in self.players}
        guessed = self._guess(free_s, unplaced.processes)
        used_s = {name: (used.get(name, 0) + unplaced.busy * guessed[name]) * span_s for name in self.players}
        self._unlump(used_s, stretches)
        for name, lag_s in self._lags_after(stretches, used_s).items():
            self.players[name].lag_s = lag_s
        price = sum(at.price * length_s for at, length_s in stretches) / span_s
        newness = 1 - math.exp(-span_s / _SMOOTHING_S)
        self.busy += (busy - self.busy) * newness
        self._sample_s += (span_s - self._sample_s) * newness
        for name, player in self.players.items():
            won = sum(at.price * at.shares.get(name, 0) * length_s for at, length_s in stretches)
            carry = price * player.share * MAX_LAG_S
            player.bill.add(won / HOUR_S, price * used_s[name] / HOUR_S, carry / HOUR_S)
            player.measured += (used_s[name] / span_s - player.measured) * newness
        self._learn_demands(span_s, busy * span_s, free_s, used_s)

    def forget(self) -> None:
        """The card cannot be measured, so nobody is known to want it: nobody will wait, and nobody pay."""
        self._unsampled.clear()
        self.busy = 0.0
        for player in self.players.values():
            player.appetite, player.lag_s, player.measured = Appetite(), 0.0, 0.0

    def _choose(self, lags: Mapping[str, float]) -> None:
        turn_s = max(TURN_S, _SAMPLES_A_TURN * min(self._sample_s, 1))

        def claim(name: str) -> tuple[bool, float]:
            player = self.players[name]
            return player.share > 0, lags[name] + (0 if player.paused else turn_s)

        line = sorted((name for name, p in self.players.items() if p.takes_turns), key=claim, reverse=True)
        load = sum(player.demand for player in self.players.values() if not player.takes_turns)
        waiting = set()
        for name in line:
            player = self.players[name]
            fills_gaps = load < _GAPPY and claim(name)[1] > 0
            entitled = player.share > 0 and (name == line[0] or fills_gaps)
            if entitled or load < _LIGHT or not is_rationed(1 - load, player.demand):
                load += player.demand
            else:
                waiting.add(name)
        arrays = {player.array for player in self.players.values() if player.demand}
        for name, player in self.players.items():
            player.paused = name in waiting and (None in arrays or len(arrays) > 1)

    def _stretches(self, until: float) -> list[tuple[_Stretch, float]]:
        begun = [stretch for stretch in self._unsampled if stretch.start < until]
        ends = [*(stretch.start for stretch in begun[1:]), until]
        return [(stretch, end - stretch.start) for stretch, end in zip(begun, ends, strict=False)]

    def _presumed_lags(self, now: float) -> dict[str, float]:
        stretches = self._stretches(now)
        used_s = dict.fromkeys(self.players, 0.0)
        for stretch, length_s in stretches:
            demands = {name: player.demand for name, player in self.players.items() if name in stretch.free}
            for name, demand in demands.items():
                used_s[name] += length_s * demand / max(1, sum(demands.values()))
        return self._lags_after(stretches, used_s)

    def _lags_after(
        self, stretches: list[tuple[_Stretch, float]], used_s: Mapping[str, float]
    ) -> dict[str, float]:
        """Among those who take turns, lags add up to nothing. The rest save up no credit, but keep debts."""
        rivals = {name: p for name, p in self.players.items() if p.takes_turns and p.share}
        due_s = [sum(at.shares.get(name, 0) * length_s for at, length_s in stretches) for name in rivals]
        changes = lag_changes(due_s, [used_s[name] for name in rivals])
        lags = {name: rivals[name].lag_s + change for name, change in zip(rivals, changes, strict=True)}
        mean_s = sum(lags.values()) / max(1, len(lags))
        return {
            name: clamp(lags[name] - mean_s, MAX_LAG_S) if name in lags else min(0, player.lag_s)
            for name, player in self.players.items()
        }

    def _learn_demands(
        self, span_s: float, busy_s: float, free_s: Mapping[str, float], used_s: Mapping[str, float]
    ) -> None:
        load = {name: player.demand * free_s[name] / span_s for name, player in self.players.items()}
        overrun_s = {name: max(0, used_s[name] - free_s[name]) for name in self.players}
        for name, player in self.players.items():
            # Time lost to another's overrun says nothing of what this job wants.
            chance_s = max(0, free_s[name] - sum(overrun_s.values()) + overrun_s[name])
            others_s = max(0, busy_s - used_s[name] - (span_s - chance_s))
            player.appetite.observe(chance_s, used_s[name], others_s, sum(load.values()) - load[name])

    def _unlump(self, used_s: dict[str, float], stretches: list[tuple[_Stretch, float]]) -> None:
        """A sample can credit all of its time to the job that had the card at its end. What that job cannot
        have had, since it had yet to be resumed, goes back to those before it.
        """
        first = stretches[0][0]
        before = {name: p.demand for name, p in self.players.items() if name in first.free and p.demand}
        for name in used_s.keys() & (stretches[-1][0].free - first.free):
            resumed = next(at for at, (stretch, _) in enumerate(stretches) if name in stretch.free)
            excess_s = max(0, used_s[name] - sum(length_s for _, length_s in stretches[resumed:]))
            used_s[name] -= excess_s
            for other, demand in before.items():
                used_s[other] += excess_s * demand / sum(before.values())

    def _guess(self, free_s: Mapping[str, float], processes: float) -> Mapping[str, float]:
        """Whose unplaced kernels were: the keenest jobs', no more of them than there were processes. If those
        leave a process unexplained, an idle job is suspected now and then, and its turn settles it.
        """
        keen = sorted(
            (p.demand for name, p in self.players.items() if p.demand and free_s[name]), reverse=True
        )
        least = keen[int(processes) - 1] if 0 < processes < len(keen) else 0.0
        retry_s = _RETRY_S if processes > len(keen) else math.inf
        weights = {
            name: free_s[name] * (min(1, player.demand / _LIGHT) or player.appetite.quiet_s > retry_s)
            if player.demand >= least
            else 0.0
            for name, player in self.players.items()
        }
        likely = weights if any(weights.values()) else free_s
        return {name: part and part / sum(likely.values()) for name, part in likely.items()}
