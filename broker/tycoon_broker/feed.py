"""Turns the news into pages of events, each as its reader may see it. With no reader, no news is kept."""

import asyncio
import os
from itertools import islice
from typing import NamedTuple

from tycoon_broker import views
from tycoon_broker.host_views import holders, host_view
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.news import Entry, News, Subject
from tycoon_broker.roster import Roster
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.events import Event, EventPage, Watch
from tycoon_core.service.tasks import Changes, Supervisor

_PAGE = 200
_TICK_S = 0.25
_LINGER_TICKS = 240
"""For a reader between two calls."""
_DRIFTS_A_TICK = 125
_WAITING_A_TICK = 25


class Place(NamedTuple):
    """A reader has had the entries up to `read`, and is not told of ends up to `began`."""

    epoch: str
    read: int
    began: int


class Feed:
    def __init__(self, life: Lifecycle, roster: Roster, tasks: Supervisor) -> None:
        self._life, self._roster, self._tasks = life, roster, tasks
        self._news: News | None = None
        self._epoch = ""
        self._changes = Changes()
        self._waiting = self._unread_ticks = 0
        self._wakes = False

    async def wait(self, cursor: str, wait_s: float) -> None:
        """Until there is news after the cursor, for this reader or another."""
        if not ((news := self._news) and (place := self._place(cursor))):
            return
        self._waiting += 1
        try:
            await self._changes.until(lambda: news.last > place.read, wait_s)
        finally:
            self._waiting -= 1

    async def page(self, reader: Member, watch: Watch, cursor: str) -> EventPage:
        news, events = self._news or self._open(), []
        self._unread_ticks = 0
        if not (place := self._place(cursor)):
            is_whole = watch.present or bool(cursor)
            place = Place(self._epoch, 0 if is_whole else news.last, news.last)
            events += [Event("reset")] * is_whole

        def is_wanted(entry: Entry) -> bool:
            if entry.has_ended and entry.number <= place.began:
                return False
            return watch.hosts if entry.owner is None else watch.everyone or entry.owner == reader.name

        entries = list(islice(filter(is_wanted, news.after(place.read)), _PAGE))
        more = len(entries) == _PAGE
        read = entries[-1].number if more else news.last
        events += await self._events(reader, entries)
        return EventPage(events, f"{place.epoch}.{read}.{place.began}", more)

    def _place(self, cursor: str) -> Place | None:
        """None if the reader must begin again."""
        epoch, *numbers = cursor.split(".")
        if not self._news or epoch != self._epoch:
            return None
        place = Place(epoch, *map(int, numbers))
        return place if self._news.forgotten <= max(place.read, place.began) <= self._news.last else None

    async def _events(self, reader: Member, entries: list[Entry]) -> list[Event]:
        life, records, events, stored = self._life, self._life.records, [], []
        for entry in entries:
            if isinstance(entry.subject, str):
                events.append(entry.shown or self._show_host(entry, entry.subject))
            elif (job := records.live.get(entry.subject)) and not job.finished:
                events.append(Event("job", job=views.job_view(life, job, reader)))
                if entry.waited_for is None:
                    entry.waited_for = self._waits_for(job.id)
            else:
                stored.append(entry.subject)
        if stored:  # An end is told only once it is on disk, since after a takeover it could be different.
            await records.store.commit()
            ended = await records.finished(stored)
            events += (Event("job", job=views.job_view(life, job, reader)) for job in ended if job.finished)
        return events

    def _show_host(self, entry: Entry, name: str) -> Event:
        if book := self._life.books.hosts.get(name):
            info = host_view(self._roster, book, self._life.clock())
            entry.shown = Event("host", host=info, holders=holders(self._roster, name))
        return entry.shown or Event("host_gone", name=name)

    def _open(self) -> News:
        news = self._news = self._life.records.news = self._life.books.news = News(self._wake_soon)
        self._epoch = os.urandom(8).hex()
        for name in sorted(self._life.books.hosts):
            news.note(name)
        for job in self._life.records.live.values():
            news.note(job.id, job.record.terms.owner, has_ended=job.finished)
        self._tasks.start(self._keep(news))
        return news

    def _wake_soon(self) -> None:
        """Once for all that one handler changes, and after it."""
        if self._waiting and not self._wakes:
            self._wakes = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        self._wakes = False
        self._changes.notify()

    async def _keep(self, news: News) -> None:
        """Pass on what changes slowly, at a pace that does not grow with the cluster, until nobody reads."""
        unchecked: list[Subject] = []
        while self._unread_ticks < _LINGER_TICKS:
            await asyncio.sleep(_TICK_S)
            self._unread_ticks = 0 if self._waiting else self._unread_ticks + 1
            news.note_drift(_DRIFTS_A_TICK)
            unchecked = unchecked or [each.subject for each in news.entries.values() if each.waited_for]
            for subject in unchecked[-_WAITING_A_TICK:]:
                told = (entry := news.entries.get(subject)) and entry.waited_for
                if told and told != self._waits_for(int(subject)):
                    news.note_again(subject)
            del unchecked[-_WAITING_A_TICK:]
        self._news = self._life.records.news = self._life.books.news = None

    def _waits_for(self, job_id: int) -> object:
        """Nothing happens to a waiting job when its reason or its pace changes, so they are looked at."""
        if not (job := self._life.records.live.get(job_id)) or job.finished or job.attempts:
            return None
        rate = job.record.terms.bid.rate(self._life.bids.pace(job))
        return views.why_waiting(self._life, job)[0], f"{rate:.1e}"
