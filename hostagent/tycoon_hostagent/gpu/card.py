"""One card at work: its readings go to the turns, and the turns go to the driver.

Nobody stays paused on a card that fails or stops answering.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from tycoon_core.messages.cards import CardState
from tycoon_hostagent.drivers.base import Driver
from tycoon_hostagent.gpu.census import Census, coarse
from tycoon_hostagent.gpu.turns import Player, Turns, Unplaced
from tycoon_hostagent.nvml import Activity, CardFault, Reading, Sensor

T = TypeVar("T")
_POLL_S = (1.0, 0.2, 0.05)
"""With no job, with one, and with more."""
ANSWER_S = 5.0
_LATELY_S = 1.5
_log = logging.getLogger(__name__)


@dataclass
class Seat:
    """A job's place on one card. With `limit_bytes` it shares the card."""

    player: Player
    limit_bytes: int | None
    mem_bytes: int = 0
    over_memory: bool = False
    paused_at: float | None = None
    paused_s: float = 0.0

    def count_pause(self, now: float) -> None:
        if self.paused_at is not None:
            self.paused_s += now - self.paused_at
            self.paused_at = now


class Card:
    def __init__(self, driver: Driver, uuid: str) -> None:
        self._driver, self._uuid = driver, uuid
        self._sensor, self._census, self._turns = Sensor(uuid), Census(driver.pids), Turns()
        self._seats: dict[str, Seat] = {}
        self._limits_to_set: dict[str, int] = {}
        self._unplaced_ran_at: dict[int, float] = {}
        self._used_bytes = 0
        self._fault: str | None = None
        self._joined = asyncio.Event()
        self.has_been_read = asyncio.Event()

    @property
    def price_micros(self) -> float:
        return self._turns.price_micros

    def seat(self, slot: str, limit_bytes: int | None, array: int | None) -> Seat:
        player = self._turns.players[slot] = Player(pausable=limit_bytes is not None, array=array)
        self._seats[slot] = Seat(player, limit_bytes)
        if limit_bytes is not None and self._driver.name == "cgroup-v2":
            self._limits_to_set[slot] = limit_bytes
        self._joined.set()
        self.take_turns()
        return self._seats[slot]

    def unseat(self, slot: str) -> None:
        self._limits_to_set.pop(slot, None)
        del self._turns.players[slot]
        if self._seats.pop(slot).paused_at is not None:
            self._driver.pause(slot, False)
        self.take_turns()

    def take_turns(self) -> None:
        now = time.monotonic()
        self._turns.decide(now)
        # Resuming the next before pausing the last leaves no gap on the card.
        for slot, seat in sorted(self._seats.items(), key=lambda pair: pair[1].player.paused):
            if seat.player.paused != (seat.paused_at is not None):
                self._driver.pause(slot, seat.player.paused)
                seat.count_pause(now)
                seat.paused_at = now if seat.player.paused else None

    def resume_all(self) -> None:
        self._turns.forget()
        self.take_turns()

    def state(self) -> CardState:
        return CardState(
            self._uuid,
            round(self._turns.busy, 1),
            coarse(self._used_bytes),
            float(f"{self.price_micros:.2g}"),
            self._census.strangers,
            self._fault,
        )

    async def run(self) -> None:
        try:
            while True:
                self._joined.clear()
                await self._poll()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S[min(len(self._seats), 2)]):
                        await self._joined.wait()
        finally:
            self.resume_all()

    async def _poll(self) -> None:
        limits, self._limits_to_set = self._limits_to_set, {}

        def ask() -> tuple[float, Reading]:
            for slot, mem_bytes in limits.items():
                self._sensor.limit_memory(f"{self._driver.roots[0]}/{slot}", mem_bytes)
            return time.monotonic(), self._sensor.read()

        answer = on_own_thread(ask)
        try:
            await asyncio.wait([answer], timeout=ANSWER_S)
            if not answer.done():
                self._fail("NVML does not answer.")
            self._take_in(*await answer)
        except CardFault as fault:
            self._fail(str(fault))
        finally:
            answer.cancel()

    def _fail(self, fault: str) -> None:
        if fault != self._fault:
            _log.warning("%s is off sale. %s", self._uuid, fault)
        self._fault = fault
        self.has_been_read.set()
        self.resume_all()

    def _take_in(self, asked_at: float, reading: Reading) -> None:
        census, now = self._census, time.monotonic()
        self._fault, self._used_bytes = None, reading.used_bytes
        census.take(now, reading.processes, self._seats)
        self.has_been_read.set()
        for slot, seat in self._seats.items():
            own = (process for pid, process in reading.processes.items() if census.slot_of(pid) == slot)
            seat.mem_bytes = sum(process.mem_bytes or 0 for process in own)
            seat.over_memory |= seat.limit_bytes is not None and seat.mem_bytes > seat.limit_bytes
        if reading.activity:
            self._account(asked_at - reading.activity.age_s, reading.activity)
        self.take_turns()

    def _account(self, until: float, activity: Activity) -> None:
        if activity.by_pid is None:
            self._turns.observe(until, activity.busy, {}, Unplaced(activity.busy))
            return
        used: defaultdict[str, float] = defaultdict(float)
        ran_at = {pid: at for pid, at in self._unplaced_ran_at.items() if until - at < _LATELY_S}
        unplaced = 0.0
        for pid, part in activity.by_pid.items():
            if owner := self._census.slot_of(pid):
                used[owner] += part
            elif part and self._census.is_unplaced(pid):
                unplaced, ran_at[pid] = unplaced + part, until
        self._unplaced_ran_at = ran_at
        self._turns.observe(until, activity.busy, used, Unplaced(unplaced, len(ran_at)))


def on_own_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """A pool's threads are joined at exit, and a call into a wedged driver never returns."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def work() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, name="nvml", daemon=True).start()
    return asyncio.wrap_future(answer)
