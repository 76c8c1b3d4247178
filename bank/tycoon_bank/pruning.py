"""Replaces the journal's old entries with a signed checkpoint, and audits from there.

Now and then the bank signs a mark: the journal's length and digest, with its running time. Once a mark is old
enough, the entries up to it are replayed. Only if they are faultless and end in its digest does the bank sign
what they add up to, so it never vouches for what someone else wrote. The checkpoint is stored and the entries
are deleted in one batch of writes.
"""

import asyncio
import functools
import logging
import math

import msgspec

from tycoon_bank.audit import Auditor, decode_entry
from tycoon_bank.journal import Journal, chain, read_entries, read_snapshot, unseal
from tycoon_bank.records import Checkpoint
from tycoon_core.errors import Conflict
from tycoon_core.messages.accounts import AuditReport
from tycoon_core.money import HOUR_S
from tycoon_core.service.store import Store
from tycoon_core.service.sweeping import Sweeper
from tycoon_core.signing import Key, Signable

log = logging.getLogger(__name__)
MOST_ENTRIES = 2_000_000
"""Entries this far from the end go whatever their age, unless all are to be kept for ever. Each account that
pays at a host makes 8,640 a day, so age alone would let a busy cluster's journal outgrow the head's memory.
"""
_MARKS = 20
"""At least so many marks fall within what is kept."""
_encode = msgspec.msgpack.encode


class Mark(Signable, frozen=True, tag="tycoon.mark.v1"):
    entry: int
    digest: bytes
    running_s: float


class Pruner:
    def __init__(self, store: Store, key: Key, journal: Journal, keep_s: float) -> None:
        self._store, self._key, self._journal = store, key, journal
        self.sweeper = Sweeper(store, "journal", keep_s)
        self._mark_every_s = min(keep_s / _MARKS or HOUR_S, HOUR_S)
        self._latest = Mark(0, b"", -math.inf)
        self._audited = Checkpoint()
        self._retry_s = 0.0
        self._in_place = asyncio.Lock()
        """While it is held, the stored entries keep their places."""

    async def load(self) -> None:
        await self.sweeper.load()
        stored = await self._store.read("LINDEX", "marks", -1)
        self._latest = unseal(stored or b"", Mark, self._key.public) or self._latest

    async def run(self) -> None:
        await self.sweeper.run(self.drop)

    async def audit(self) -> AuditReport:
        async with self._in_place:
            acknowledged = self._journal.length
            await self._store.commit()
            snapshot = await read_snapshot(self._store, self._key.public)
            auditor = await self._replay(snapshot.checkpoint, snapshot.length)
            report = auditor.report(snapshot, acknowledged)
            if report.ok and snapshot.head:
                self._audited = auditor.checkpoint(snapshot.head.entry, snapshot.head.digest)
            return report

    async def drop(self, cutoff_s: float) -> bool:
        self._mark_if_due()
        await self._store.commit()
        return await self._journal.statements.drop(cutoff_s) or await self._pass_first_mark(cutoff_s)

    def _mark_if_due(self) -> None:
        journal, now_s = self._journal, self.sweeper.clock.now_s()
        new, waited_s = journal.length - self._latest.entry, now_s - self._latest.running_s
        if new > 0 and (waited_s >= self._mark_every_s or new >= MOST_ENTRIES / _MARKS):
            self._latest = Mark(journal.length, journal.digest, now_s)
            self._store.write("RPUSH", "marks", _encode(self._key.sign(self._latest)))

    def _is_due(self, mark: Mark, cutoff_s: float) -> bool:
        is_far_back = self._journal.length - mark.entry >= MOST_ENTRIES
        return mark.running_s <= cutoff_s or (is_far_back and self.sweeper.keep_s > 0)

    async def _pass_first_mark(self, cutoff_s: float) -> bool:
        store, now_s = self._store, self.sweeper.clock.now_s()
        if now_s < self._retry_s or not (stored := await store.read("LINDEX", "marks", 0)):
            return False
        if not (mark := unseal(stored, Mark, self._key.public)):
            log.warning("A mark in the journal is not signed by the bank, and is ignored.")
        elif not self._is_due(mark, cutoff_s):
            return False
        else:
            try:
                await self._prune_to(mark)
            except Conflict as fault:
                log.warning("The journal is not being pruned: %s", fault)
                self._retry_s = now_s + self._mark_every_s
                return False
        store.write("LPOP", "marks")
        return True

    async def _prune_to(self, mark: Mark) -> None:
        store = self._store
        snapshot = await read_snapshot(store, self._key.public)
        if snapshot.damage:
            raise Conflict(snapshot.damage[0], "See `tycoon audit`.", code="damaged_books")
        number = snapshot.checkpoint.entry
        if (count := mark.entry - number) <= 0:
            return
        checkpoint = (await self._replay(snapshot.checkpoint, count)).checkpoint(mark.entry, mark.digest)
        # Lines come first: after a crash, the entries are still there to name the rest.
        async for page in read_entries(store, count):
            entries = enumerate(map(decode_entry, page), number + 1)
            await self._journal.statements.note_pruned(entries, mark.running_s)
            number += len(page)
        async with self._in_place:
            store.write("SET", "checkpoint", _encode(self._key.sign(checkpoint)))
            store.write("LTRIM", "journal", count, -1)

    async def _replay(self, start: Checkpoint, count: int) -> Auditor:
        """Entries that still hash to what the last clean audit saw add up to what they did then."""
        known = self._audited
        if not (start.entry < known.entry <= start.entry + count and await self._leads_to(start, known)):
            known = start
        auditor = Auditor(start, known)
        async for page in read_entries(self._store, count, known.entry - start.entry):
            for entry in page:
                auditor.replay(entry)
        return auditor

    async def _leads_to(self, start: Checkpoint, end: Checkpoint) -> bool:
        digest = start.digest
        async for page in read_entries(self._store, end.entry - start.entry):
            digest = functools.reduce(chain, page, digest)
        return digest == end.digest
