"""Wall clocks that are wrong, or jump, under real services. Jobs run on, and nobody pays for the jump."""

import time
from pathlib import Path

from harness import BUSY, eventually, running_cluster

TWO_YEARS_S = 2 * 365 * 86400
BID = 3600


class Clock:
    def __init__(self, path, offset_s):
        self._path = path
        self.env = {"PYTHONPATH": str(Path(__file__).with_name("wrong_clock")), "CLOCK_OFFSET": str(path)}
        self.set(offset_s)

    def set(self, offset_s):
        (draft := self._path.with_suffix(".new")).write_text(str(offset_s))
        draft.replace(self._path)


def test_head_jumps_two_years_and_back_beside_a_host_that_is_two_minutes_behind(tmp_path):
    at_head, at_host = Clock(tmp_path / "head", 0), Clock(tmp_path / "host", -120)
    with running_cluster("--cpus", "1", "--listen", "127.0.0.2", env=at_head.env) as head:
        host = head.guest()
        host.cli(
            "join", head.invite("--host"), "--name", "slow", "--port", "0", "--cpus", "1", env=at_host.env
        )
        ada = head.login("ada", "--income", "10", "--balance", "10000").client()
        began, early = time.monotonic(), ada.submit(["true"]).wait(30)
        jobs = [ada.submit(BUSY, bid=BID, require="host=slow", time="1h") for _ in range(2)]
        try:
            for offset_s in (0, TWO_YEARS_S, 0):
                at_head.set(offset_s)
                spent = jobs[0].show().spent
                eventually(lambda spent=spent: jobs[0].show().spent > spent + 0.5, 60)
                for place in ("host=slow", "host!=slow"):
                    assert ada.submit(["true"], require=place, bid=BID).wait(60).exit_code == 0
            assert [job.show().state for job in jobs] == ["running"] * 2
        finally:
            at_head.set(0)
            ended = [job.cancel() for job in jobs]
        most = BID * (time.monotonic() - began) / 3600
        assert all(0 < job.spent <= most for job in ended)
        assert all(-line.credits <= most for line in ada.statement().lines if line.job)
        assert 10_000 - 3 * most <= ada.balance().balance < 10_000
        assert ada.show(early.id).state == "succeeded"
