"""The broker's routes for jobs while Redis lags or its disk is full."""

import asyncio
from types import SimpleNamespace

import pytest

import tycoon
from lab import Lab
from tycoon_broker.job_routes import JobRoutes
from tycoon_core.messages import jobs
from tycoon_core.messages.accounts import Member


@pytest.fixture
def lab():
    lab = Lab()
    lab.connect("a")
    lab.routes = JobRoutes(lab.life, lab.roster, lab.broker, None, None)
    lab.call = SimpleNamespace(caller=Member("ada", "user", b""), job_id=1)

    async def commit():
        raise tycoon.Unavailable("Not confirmed.", code="outcome_unknown")

    lab.store.commit = commit
    return lab


@pytest.mark.parametrize(("route", "query"), [("_job", jobs.JobQuery()), ("_why", None)])
def test_an_end_that_is_not_on_disk_is_not_told(lab, route, query):
    job, host = lab.submit(), lab.hosts["a"]
    assert asyncio.run(getattr(lab.routes, route)(lab.call, query))
    lab.roster.on_reports("a", host.end(job.attempts[0].key))
    with pytest.raises(tycoon.Unavailable, match="Not confirmed"):
        asyncio.run(getattr(lab.routes, route)(lab.call, query))


@pytest.mark.parametrize(("trouble", "stops"), [("disk_full", True), ("unavailable", False)])
def test_a_job_can_be_stopped_while_the_heads_disk_is_full(lab, trouble, stops):
    def check_writable():
        raise tycoon.Unavailable("No writes.", code=trouble)

    lab.submit()
    lab.store.check_writable = check_writable
    with pytest.raises(tycoon.Unavailable, match="Not confirmed" if stops else "No writes"):
        asyncio.run(lab.routes._cancel(lab.call, None))
    assert bool(lab.hosts["a"].stopping) == stops
