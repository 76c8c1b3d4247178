"""All of a host's cards, as the agent sees them. A host without cards does nothing."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tycoon_core.messages.cards import CardOffer, CardState
from tycoon_hostagent import nvml
from tycoon_hostagent.drivers.base import Driver
from tycoon_hostagent.gpu.card import Card, Seat, on_own_thread
from tycoon_hostagent.gpu.discovery import MASK, is_unknown, rediscover

_LOOK_AGAIN_S = 2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuUse:
    """`owed_micros` and `paused_s` are new since the last reading. Shares are in cards."""

    owed_micros: int = 0
    paused_s: float = 0.0
    paid_share: float = 0.0
    measured_share: float = 0.0
    paying_micros: float = 0.0
    mem_bytes: int = 0
    peak_bytes: int = 0
    idle_s: float = 0.0
    over_memory: bool = False


@dataclass
class _Job:
    uuids: Sequence[str] = ()
    mem_bytes: int | None = None
    array: int | None = None
    seats: dict[Card, Seat] = field(default_factory=dict)
    peak_bytes: int = 0


class Gpus:
    """Every method is safe on a slot that was never admitted."""

    def __init__(self, driver: Driver, offers: Sequence[CardOffer]) -> None:
        self._driver = driver
        self.offers = list(offers)
        self._cards = {offer.uuid: Card(driver, offer.uuid) for offer in offers if not is_unknown(offer)}
        cards = nvml.list_cards()
        self._devices = {card.uuid: card.device for card in cards}
        faults = {card.uuid: card.fault for card in cards}
        self._unknown: dict[str, CardState] = {}
        for offer in filter(is_unknown, offers):
            fault = faults.get(offer.uuid, "NVML does not answer.")
            _log.warning("GPU %d is off sale. %s", offer.index, fault)
            self._unknown[offer.uuid] = CardState(offer.uuid, fault=fault)
        self._jobs: dict[str, _Job] = {}

    async def run(self, on_new_offers: Callable[[], None] = lambda: None) -> None:
        """Until cancelled, even with no cards. `on_new_offers` is called as `offers` and `states` change."""
        async with asyncio.TaskGroup() as group:
            for card in self._cards.values():
                group.create_task(card.run())
            while any(map(is_unknown, self.offers)):
                await asyncio.sleep(_LOOK_AGAIN_S)
                offers = await on_own_thread(lambda: rediscover(self.offers))
                if offers != self.offers:
                    await self._welcome(offers, group)
                    self.offers = offers
                    on_new_offers()
            await asyncio.Event().wait()

    async def _welcome(self, offers: Sequence[CardOffer], group: asyncio.TaskGroup) -> None:
        """Start on the cards that have come back, with the jobs that have held them all along."""
        cards = await on_own_thread(nvml.list_cards)
        self._devices |= {card.uuid: card.device for card in cards}
        for offer in offers:
            if offer not in self.offers:
                _log.info("GPU %d answers again, as %s.", offer.index, offer.uuid)
                self._cards[offer.uuid] = Card(self._driver, offer.uuid)
                group.create_task(self._cards[offer.uuid].run())
        for slot, job in self._jobs.items():
            self._seat(slot, job)
        await self.first_look()

    async def first_look(self) -> None:
        """Return once every card has been read, or has failed. Until then none is known to be free."""
        for card in self._cards.values():
            await card.has_been_read.wait()

    def close(self) -> None:
        for slot in list(self._jobs):
            self.release(slot)

    def environment(self, uuids: Sequence[str]) -> dict[bytes, bytes]:
        """An unset mask would show every card, so a job with none gets an empty one."""
        return {MASK.encode(): ",".join(uuids).encode()}

    def other_devices(self, uuids: Sequence[str]) -> list[str]:
        """The machine's cards but these. None, if there is no telling which files are these cards'."""
        own = {self._devices.get(uuid, "") for uuid in uuids}
        if "" in own:
            return []
        # A card that NVML cannot describe still has its file.
        files = (f"/dev/{name}" for name in os.listdir("/dev") if name[:6] == "nvidia" and name[6:].isdigit())
        return sorted({*self._devices.values(), *files} - own - {""})

    def admit(self, slot: str, uuids: Sequence[str], mem_bytes: int | None, array: int | None = None) -> None:
        """With `mem_bytes` the job shares its card. A card that is no longer on sale goes unmetered."""
        self.release(slot)
        self._jobs[slot] = _Job(uuids, mem_bytes, array)
        self._seat(slot, self._jobs[slot])

    def _seat(self, slot: str, job: _Job) -> None:
        for uuid in job.uuids:
            if (card := self._cards.get(uuid)) and card not in job.seats:
                job.seats[card] = card.seat(slot, job.mem_bytes, job.array)

    def release(self, slot: str) -> None:
        for card in self._jobs.pop(slot, _Job()).seats:
            card.unseat(slot)

    def set_bid(self, slot: str, bid_micros: float, stopping: bool) -> None:
        for card, seat in self._jobs.get(slot, _Job()).seats.items():
            player = seat.player
            if seat.limit_bytes is not None and (player.bid, player.pausable) != (bid_micros, not stopping):
                player.bid, player.pausable = bid_micros, not stopping
                card.take_turns()

    def meter(self, slot: str) -> GpuUse:
        """Only turns are charged for here: a job that has its cards to itself owes nothing for their time."""
        if not (job := self._jobs.get(slot, _Job())).seats:
            return GpuUse()
        seats, paused_s = job.seats.values(), 0.0
        for seat in seats:
            seat.count_pause(time.monotonic())
            paused_s, seat.paused_s = paused_s + seat.paused_s, 0.0
        mem_bytes = sum(seat.mem_bytes for seat in seats)
        job.peak_bytes = max(job.peak_bytes, mem_bytes)
        return GpuUse(
            owed_micros=sum(seat.player.bill.collect() for seat in seats),
            paused_s=paused_s,
            paid_share=sum(1.0 if seat.limit_bytes is None else seat.player.share for seat in seats),
            measured_share=sum(seat.player.measured for seat in seats),
            paying_micros=sum(card.price_micros * seat.player.share for card, seat in job.seats.items()),
            mem_bytes=mem_bytes,
            peak_bytes=job.peak_bytes,
            idle_s=min(seat.player.appetite.quiet_s for seat in seats),
            over_memory=any(seat.over_memory for seat in seats),
        )

    def states(self) -> list[CardState]:
        return [self._unknown.get(offer.uuid) or self._cards[offer.uuid].state() for offer in self.offers]
