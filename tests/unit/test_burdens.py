"""No one account's waiting jobs can fill the broker's memory."""

import pytest

from lab import Lab
from tycoon_broker import burdens
from tycoon_core.errors import Conflict


def test_account_at_its_limit_is_refused_until_a_job_ends_and_others_are_not(monkeypatch):
    monkeypatch.setattr(burdens, "MAX_BYTES", 1 << 20)
    lab = Lab()
    jobs = [lab.submit(script=bytes(400 << 10)) for _ in range(3)]
    with pytest.raises(Conflict, match="ada have 1 MiB"):
        lab.submit()
    lab.submit("bob")
    lab.broker.on_cancel(jobs[0])
    assert lab.submit().id == 5
