"""Which jobs and hosts have changed, in order. It exists only while someone watches.

Each has one entry, which moves to the end when it changes. So all readers share one log, each is no more than
a place in it, and one that stalls holds no memory.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from tycoon_core.messages.events import Event
from tycoon_core.messages.status import Status

MOST_ENDED = 20_000
"""A reader that falls further behind than this many ends must begin again."""
_NOTICEABLE = 0.02
Subject = int | str
"""A job's id or a host's name."""


@dataclass(slots=True)
class Entry:
    number: int
    subject: Subject
    owner: str | None
    """None for a host."""
    has_ended: bool
    shown: Event | None = None
    """For a host, which looks the same to everyone."""
    waited_for: object = None
    """What a reader was told of why the job waits."""


class News:
    def __init__(self, on_entry: Callable[[], None]) -> None:
        self.last = 0
        self.forgotten = 0
        """The number of the latest end that is no longer here."""
        self.entries: dict[Subject, Entry] = {}
        self.drifted: OrderedDict[Subject, None] = OrderedDict()
        """Their figures have moved too little to be news yet."""
        self._on_entry = on_entry
        self._log: list[Entry] = []
        self._ended: OrderedDict[Subject, None] = OrderedDict()

    def note(self, subject: Subject, owner: str | None = None, *, has_ended: bool = False) -> None:
        self.last += 1
        entry = self.entries[subject] = Entry(self.last, subject, owner, has_ended)
        self._log.append(entry)
        self.drifted.pop(subject, None)
        self._ended.pop(subject, None)
        if has_ended:
            self._ended[subject] = None
            if len(self._ended) > MOST_ENDED:
                self.forgotten = self.entries.pop(self._ended.popitem(last=False)[0]).number
        if len(self._log) > 2 * len(self.entries) + 64:
            self._log = list(self.after(0))
        self._on_entry()

    def note_again(self, subject: Subject) -> None:
        if (entry := self.entries.get(subject)) and not entry.has_ended:
            self.note(subject, entry.owner)

    def note_report(self, job: int, host: str, old: Status, new: Status) -> None:
        """Hosts report every second, mostly that a little more was used and spent."""
        if _has_moved(old, new):
            self.note_again(job)
            self.note_again(host)
        elif old != new:
            self.drifted[job] = self.drifted[host] = None

    def note_drift(self, most: int) -> None:
        """Those that have waited longest, and few, since real news would have to queue behind them."""
        for _ in range(min(most, len(self.drifted))):
            self.note_again(self.drifted.popitem(last=False)[0])

    def after(self, number: int) -> Iterator[Entry]:
        log, entries = self._log, self.entries
        for at in range(bisect_right(log, number, key=attrgetter("number")), len(log)):
            if entries.get((entry := log[at]).subject) is entry:
                yield entry


def _has_moved(old: Status, new: Status) -> bool:
    return not (
        old.state == new.state
        and old.reason == new.reason
        and math.isclose(old.funded_micros, new.funded_micros, rel_tol=_NOTICEABLE)
        and math.isclose(old.paid_cores, new.paid_cores, rel_tol=_NOTICEABLE, abs_tol=_NOTICEABLE)
        and math.isclose(old.paid_gpus, new.paid_gpus, rel_tol=_NOTICEABLE, abs_tol=_NOTICEABLE)
    )
