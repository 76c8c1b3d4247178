"""What keeps a waiting job off each host. It asks the same questions as placement, but afresh and of all."""

import math
from collections import defaultdict
from itertools import takewhile

from tycoon_broker.books import HostBook
from tycoon_broker.jobs import LiveJob
from tycoon_broker.lifecycle import Lifecycle, kind_of
from tycoon_broker.matching import misfits
from tycoon_broker.prospects import least_bid
from tycoon_broker.rooms import room_at
from tycoon_core.market import reaches
from tycoon_core.messages.advice import Obstacle
from tycoon_core.units import format_size

_EXAMPLES = 3


class Survey:
    """`asking_micros` has, for each host where only its bid is too low, what one task would have to bid."""

    def __init__(self, life: Lifecycle, job: LiveJob) -> None:
        self._life, self._kind = life, kind_of(job)
        ask = life.bids.ask(job, life.bids.weigh(job)[0])
        self.bid_micros, self._claims = ask.weight_micros, life.queue.claims_above(ask, job.id, life.clock())
        self.asking_micros: dict[str, float] = {}
        found = defaultdict(list)
        for book in life.books.hosts.values():
            never = [(misfit.code, misfit.need) for misfit in misfits(book, self._kind.shape)]
            for cause in never or self._passing_causes(book):
                found[cause].append(book.name)
        self.obstacles = [
            Obstacle(code, need, len(names), sorted(names)[:_EXAMPLES])
            for (code, need), names in sorted(found.items(), key=lambda item: -len(item[1]))
        ]
        self.suited = life.queue.matcher.matches(self._kind.shape).cores
        self.ahead = [
            waiter
            for waiter in takewhile(lambda each: each.ask.rank <= ask.rank, life.queue.all_waiters())
            if waiter.job != job.id and not self.suited.keys().isdisjoint(waiter.awaited)
        ]
        """The waiting jobs that come before this one for the same hosts, best first."""

    def _passing_causes(self, book: HostBook) -> list[tuple[str, str]]:
        kind, shape = self._kind, self._kind.shape
        if book.up and book.trouble:
            return [("trouble", book.trouble)]
        if not book.open:
            return [("draining", "draining") if book.up else ("down", "down")]
        if kind.crowds(self._life.books, book):
            return [("spread", f"at the limit of {kind.most_together} for each {shape.spread_label}")]
        if shape.holds and (held := self._held(book)):
            return held
        self.asking_micros[book.name] = least = least_bid(book, shape, kind.array)
        return [
            ("ready", "with room for it") if reaches(self.bid_micros, least) else ("full", "full at this bid")
        ]

    def _held(self, book: HostBook) -> list[tuple[str, str]]:
        shape, causes = self._kind.shape, []
        memory, cards = room_at(book).lacks(shape)
        if memory:
            need = f"with less than {format_size(shape.mem_bytes or 0)} of memory free"
            causes.append(("mem_held", need + ", and files left in /dev/shm" * bool(book.lacking_bytes)))
        if cards:
            if shape.gpu_mem_bytes:
                need = f"with {format_size(shape.gpu_mem_bytes)} free on no GPU"
            else:
                need = "with no GPU free" if shape.gpus == 1 else f"with fewer than {shape.gpus} GPUs free"
            if not all(book.sells(card.uuid) for card in book.offer.cards):
                need += ", and a GPU that has failed or is in use outside Tycoon"
            causes.append(("gpus_held", need))
        if not causes and not room_at(book).beside(self._claims[book.name]).has_room(shape):
            causes.append(("claimed", "with room that is set aside for a job that comes first"))
        return causes

    def cheapest(self) -> tuple[str, float]:
        """The cheapest host, or for a gang the dearest of enough cheap ones, and the bid that it takes."""
        hosts = sorted(self.asking_micros.items(), key=lambda item: item[1])
        return hosts[self._kind.nodes - 1] if len(hosts) >= self._kind.nodes else ("", math.inf)
