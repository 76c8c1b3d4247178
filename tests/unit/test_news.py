"""The log that all watchers share: it tells of every change, and stays bounded whoever stalls."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from lab import Lab
from tycoon_broker import feed, news
from tycoon_broker.feed import Feed
from tycoon_broker.news import News
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.events import Watch
from tycoon_core.messages.specs import BidRequest


class Reader:
    """Keeps what it is told, as a page does. The feed's slow work is left to `tick`."""

    def __init__(self, lab, **watch):
        self.lab, self.watch, self.cursor, self.started = lab, Watch(**watch), "", []
        self.jobs, self.hosts, self.resets = {}, {}, 0
        self.feed = Feed(lab.life, lab.roster, SimpleNamespace(start=self.started.append))

        async def commit():
            lab.store.sync()

        async def finished(ids):
            return [lab.jobs[job_id] for job_id in ids]

        lab.store.commit, lab.records.finished = commit, finished

    def read(self, pages=1000):
        events = []
        for _ in range(pages):
            page = asyncio.run(self.feed.page(Member("ada", "user", b""), self.watch, self.cursor))
            self.cursor, events = page.cursor, events + page.events
            if not page.more:
                break
        for event in events:
            if event.kind == "reset":
                self.jobs, self.hosts, self.resets = {}, {}, self.resets + 1
            elif event.job:
                self.jobs[event.job.id] = event.job
            elif event.host:
                self.hosts[event.host.name] = event
            else:
                del self.hosts[event.name]
        return events

    def tick(self):
        """Until it gives up on its readers."""
        asyncio.run(self.started.pop())


@pytest.fixture
def lab(monkeypatch):
    monkeypatch.setattr(feed, "_TICK_S", 0)
    monkeypatch.setattr(feed, "_PAGE", 5)
    return Lab()


@pytest.fixture
def reader(lab):
    reader = Reader(lab, everyone=True)
    yield reader
    for work in reader.started:
        work.close()


@pytest.mark.parametrize("seed", range(5))
def test_a_reader_that_lags_still_ends_up_knowing_how_everything_stands(lab, reader, seed):
    draw = random.Random(seed)
    for name in "abc":
        lab.connect(name, cores=2)
    for _ in range(150):
        live = [job for job in lab.jobs.values() if not job.finished]
        match draw.randrange(6):
            case 0 | 1:
                lab.submit(draw.choice(["ada", "bob"]), bid=draw.choice([1, 10, 100]))
            case 2 if live:
                lab.broker.on_bid(job := draw.choice(live), BidRequest(bid=draw.choice([1, 10, 100])))
                lab.broker.on_bid_answered(job)
            case 3 if placed := [job for job in live if job.attempts]:
                lab.end(draw.choice(placed))
            case 4:
                reader.read(pages=1)
        lab.run(seconds=60)
    lab.records.news.note_drift(1000)
    reader.read()
    for job in lab.jobs.values():
        if told := reader.jobs.get(job.id):
            truth = lab.view(job)
            assert (told.state, told.paid_cores, told.spent) == (truth.state, truth.paid_cores, truth.spent)
            assert (told.command is None) == (told.owner == "bob")
        assert told or job.finished
    for name, event in reader.hosts.items():
        assert {each.job for each in event.holders} == set(lab.hosts[name].terms)
    assert (sorted(reader.hosts), reader.resets) == (["a", "b", "c"], 1)


def test_reports_that_change_no_share_are_not_news_at_once(lab, reader):
    lab.connect("a")
    first, _ = lab.submit(bid=10), lab.submit(bid=10)
    lab.run()
    reader.read()
    lab.run(seconds=60)
    assert reader.read() == []
    lab.records.news.note_drift(1000)
    assert len(reader.read()) == 3
    assert reader.jobs[first.id].spent > 0


def test_a_host_that_falls_silent_is_told_with_its_jobs_and_then_as_gone(lab, reader):
    host = lab.connect("a")
    job = lab.submit(bid=1, retries=1)
    lab.run()
    reader.read()
    lab.roster.on_disconnect("a", host)
    reader.read()
    assert (reader.hosts["a"].host.state, reader.jobs[job.id].reason) == ("down", "host_unreachable")
    lab.tick(601)
    reader.read()
    assert (reader.hosts, reader.jobs[job.id].reason) == ({}, "no_host")


def test_a_new_reason_to_wait_is_news_and_without_readers_no_news_is_kept(lab, reader):
    host = lab.connect("a")
    lab.submit(bid=1000)
    lab.run()
    job = lab.submit(bid=1)
    assert lab.records.news is None
    reader.read()
    log = lab.records.news
    assert reader.jobs[job.id].reason == "outbid"
    lab.roster.on_disconnect("a", host)
    before = log.last
    reader.tick()
    assert job.id in [entry.subject for entry in log.after(before)]
    assert (lab.records.news, lab.life.books.news) == (None, None)
    reader.read()
    assert (reader.resets, reader.jobs[job.id].reason) == (2, "no_host")


def test_a_reader_too_far_behind_begins_again_and_a_new_one_hears_of_no_old_ends(lab, reader, monkeypatch):
    monkeypatch.setattr(news, "MOST_ENDED", 3)
    lab.connect("a")
    reader.read()
    for _ in range(4):
        lab.end(lab.submit(bid=1))
    assert [event.kind for event in reader.read()] == ["reset", "host"]
    lab.end(job := lab.submit(bid=1))
    reader.read()
    assert (reader.resets, reader.jobs[job.id].state) == (2, "succeeded")


def test_the_log_does_not_grow_with_changes_or_ends(monkeypatch):
    monkeypatch.setattr(news, "MOST_ENDED", 50)
    log = News(lambda: None)
    for number in range(5000):
        log.note("host")
        log.note(number, "ada", has_ended=True)
    assert len(log.entries) == 51
    assert len(log._log) < 200
