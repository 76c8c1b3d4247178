"""A short run of the seeded fault simulation, and proof that its auditor notices real faults."""

import asyncio
import subprocess
import sys
from collections import Counter
from pathlib import Path

from faults.simulation import play, simulate
from faults.world import World
from tycoon_bank.ledger import Ledger
from tycoon_core.service.store import Store
from tycoon_hostagent.purse import Purse

SEEDS = range(25)
FOUND_FAULTS = (73, 109, 148, 186, 195, 445, 1353, 6420, 10844, 11205)
"""Each once broke a rule. A change can shift what a seed does, so their faults are also stories."""


def rules_broken(seeds):
    """By the first seed that breaks any."""
    return next(filter(None, ({each.rule for each in simulate(seed).findings} for seed in seeds)), set())


def test_seeds_pass_the_audit():
    faults, runs = Counter(), 0
    for seed in (*SEEDS, *FOUND_FAULTS):
        result = simulate(seed)
        assert result.findings == [], f"See `python loadtests/faults.py --seed {seed}`."
        faults, runs = faults + result.faults, runs + len(result.evidence.runs)
    assert len(faults) > 20
    assert runs > 100


def test_seed_repeats_exactly_in_another_process():
    events = []
    simulate(5, events.append)
    script = Path(__file__).parents[2] / "loadtests/faults.py"
    again = subprocess.run(
        [sys.executable, script, "--seed", "5"], capture_output=True, text=True, check=True
    )
    assert len(events) > 100
    assert again.stdout.splitlines()[: len(events)] == events


def test_bank_that_pays_a_repeated_claim_again_is_caught(monkeypatch):
    settle = Ledger.settle

    def settle_afresh(self, host, claim, now):
        if (hold := self.holds.get(claim.voucher)) and sum(claim.charged_micros.values()) <= hold.left_micros:
            hold.paid_micros = {-job: micros for job, micros in hold.paid_micros.items()}
        settle(self, host, claim, now)

    monkeypatch.setattr(Ledger, "settle", settle_afresh)
    assert "charged_twice" in rules_broken(SEEDS)


def test_host_that_charges_twice_is_caught(monkeypatch):
    charge = Purse.charge
    monkeypatch.setattr(Purse, "charge", lambda *given: (charge(*given), charge(*given))[0])
    assert rules_broken(SEEDS) & {"charged_twice", "over_bid", "over_budget"}


def test_broker_that_answers_before_a_job_is_on_disk_is_caught(monkeypatch):
    async def do_not_wait(self):
        pass

    async def crash_on_an_answer(world, users, mishaps):
        await users.open_accounts([2400] * 3)
        await asyncio.sleep(1)
        world.processes["broker"].effects_left = 1
        await users.submit("ada", [(1, 0)])
        await asyncio.sleep(1)

    def rules():
        return {
            each.rule for each in play(World(0, cores=(1,), host_timeout_s=5), crash_on_an_answer).findings
        }

    assert rules() == set()
    monkeypatch.setattr(Store, "commit", do_not_wait)
    assert rules() == {"job_lost"}
