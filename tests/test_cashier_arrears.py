"""A host keeps asking for the rent that it is owed, and remembers the bank's last word."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from tycoon_core.messages import link
from tycoon_hostagent import cashier
from tycoon_hostagent.state import StateFile


@pytest.fixture
def owed(tmp_path):
    """A cashier that the bank has just refused funds for arrears, what it has sent since, and a restart."""
    with contextlib.closing(StateFile(tmp_path / "state")) as state:
        sent = []

        def start():
            return cashier.Cashier(state, SimpleNamespace(now=lambda: 0), None, None, b"", sent.append)

        first = start()
        first.owe("ada", 1, 500)
        first.provide({"ada": 100})
        first.on_funds(link.Funds("ada", sent.pop().voucher, None, True))
        yield first, sent, start


def test_arrears_are_asked_for_while_the_accounts_only_job_bids_nothing(owed, monkeypatch):
    host, sent, _ = owed
    monkeypatch.setattr(cashier, "_ROUND_S", 0.01)
    monkeypatch.setattr(cashier, "_ASK_FOR_ARREARS_S", 0.02)

    async def run_a_job():
        tending = asyncio.create_task(host.run())
        while not sent:
            host.provide({"ada": 0})
            await asyncio.sleep(0.01)
        tending.cancel()

    asyncio.run(asyncio.wait_for(run_a_job(), 5))
    assert sent[0].account == "ada"


def test_restarted_agent_still_knows_who_is_broke(owed):
    _, _, start = owed
    host = start()
    assert (host.is_broke("ada"), host.arrears_micros()) == (True, {"ada": 500})
    host.on_funds(link.Funds("ada", "", None, False))
    assert not host.is_broke("ada")
