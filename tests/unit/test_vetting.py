"""What the broker believes of a host."""

import asyncio

from fuzz.damage import run
from fuzz.links import LIES, tell
from lab import GIB, Lab
from tycoon_broker.vetting import Vetting
from tycoon_core.messages import link
from tycoon_core.messages.status import Status


def test_no_message_that_passes_breaks_the_broker():
    run(tell, LIES, 30)


def test_report_on_a_rank_that_was_never_sent_is_ignored():
    lab = Lab()
    liar, _ = lab.connect("liar"), lab.connect("honest")
    job = lab.submit(nodes=2, retries=1)
    ended = link.Report(liar.probes[0], job.record.terms.bid, Status(state="cancelled"))
    lab.hear(liar, Vetting(lab.life).vet("liar", link.Reports(0, [ended])))
    lab.answer()
    assert (len(job.attempts), job.record.launches, liar.assigned) == (2, 2, [job.id])


class Tenancy:
    """Ada pays rent at one host, for the memory that keeps Bob waiting."""

    def __init__(self):
        self.lab, self.stored = Lab(), {}
        self.lab.store.write, self.lab.store.read = self._write, self._read
        self.vetting = Vetting(self.lab.life)
        self.lab.connect("landlord")
        self.job = self.lab.submit(mem_bytes=GIB, time_s=600)
        self.lab.submit("bob", mem_bytes=GIB, time_s=600)
        self.lab.run(1)
        self.lab.tick(1)
        self.vetting.note_tenants()

    def _write(self, command, key, *words):
        if key == "tenants":
            self.stored[words[0]] = command == "HSET"

    async def _read(self, command, key):
        return [field for field, is_there in self.stored.items() if is_there]

    def believed(self, host, arrears):
        """By a broker that has just started."""
        asyncio.run((vetting := Vetting(self.lab.life)).load())
        return vetting.vet(host, link.Condition(arrears_micros=arrears)).arrears_micros


def test_only_an_account_that_was_charged_rent_at_a_host_can_owe_it_any():
    tenancy = Tenancy()
    assert tenancy.believed("landlord", {"ada": 5, "bob": 5}) == {"ada": 5}
    assert tenancy.believed("landlord", {"ada": -5}) == tenancy.believed("another", {"ada": 5}) == {}


def test_tenancy_outlasts_its_job_until_the_rent_is_paid():
    tenancy = Tenancy()
    lab, vetting = tenancy.lab, tenancy.vetting
    lab.end(tenancy.job)
    lab.tick(0.5)
    vetting.forget_tenants()
    lab.roster.on_condition("landlord", vetting.vet("landlord", link.Condition(arrears_micros={"ada": 5})))
    for _ in range(3):
        vetting.forget_tenants()
    assert tenancy.believed("landlord", {"ada": 5}) == {"ada": 5}
    lab.roster.on_condition("landlord", link.Condition())
    for _ in range(2):
        vetting.forget_tenants()
    assert tenancy.believed("landlord", {"ada": 5}) == {}
