"""A host that has joined, and then says what it likes."""

import itertools
import math

import msgspec
import pytest
from msgspec.structs import replace

import impostor
from harness import eventually
from impostor import OFFER
from tycoon_core.messages import link
from tycoon_core.messages.settlement import Claim
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Bid, attempt_key
from tycoon_core.money import MICROS

_names = (f"liar{number}" for number in itertools.count())


@pytest.fixture
def new_host(cluster, market):
    hosts = []
    yield lambda: hosts.append(impostor.new_host(cluster, next(_names))) or hosts[-1]
    for host in hosts:
        market.revoke_host(host.name)
    eventually(lambda: len(market.hosts()) == 1)


@pytest.fixture
def liar(new_host):
    return new_host()


@pytest.fixture
def alice(cluster):
    return cluster.user(income=0, balance=100)


def test_host_claims_no_more_than_its_own_vouchers(new_host, liar, alice):
    def claim(voucher, micros, by=liar, signer=None):
        signed = (signer or by).key.sign(Claim(voucher.id, micros, False))
        return by.call("bank", "POST /v1/claims", signed)

    with liar.linked() as wire:
        wire.send(link.Hello(OFFER, []))
        assert wire.funds(alice.account) is None
        alice.submit(["true"], require=f"host={liar.name}", bid=2)
        wire.next(link.Assign)
        voucher = wire.funds(alice.account)
    most, rival = voucher.amount_micros, new_host()
    assert claim(voucher, {1: most + 1}).refusal == (403, "over_voucher")
    assert claim(voucher, {1: most + 1, 2: -1}).refusal == (403, "malformed")
    assert claim(voucher, {1: 1}, by=rival).refusal == (403, "wrong_host")
    assert claim(voucher, {1: 1}, by=rival, signer=liar).refusal == (403, "bad_signature")
    assert claim(replace(voucher, id="0" * 32), {1: 1}).refusal == (409, "voucher_closed")
    assert alice.balance().balance == 100
    assert claim(voucher, {1: most}).status == 200
    assert claim(voucher, {1: most}).refusal == (409, "already_paid")
    assert claim(voucher, {1: 0, 2: 1}).refusal == (403, "over_voucher")
    assert alice.balance().balance == 100 - most / MICROS


def test_host_cannot_speak_for_another_or_for_its_jobs(market, liar, alice):
    job, head = alice.submit(["sleep", "600"], bid=0), market.hosts()[0]
    job.wait(until="started")
    key, bid = attempt_key(job.id, 0), Bid(1 << 61, None, 50 * MICROS)
    ended = link.Report(key, bid, Status(state="failed", exit_code=1, spent_micros=MICROS))
    with liar.linked() as wire:
        wire.send(link.Hello(replace(OFFER, labels={"HOST": head.name}), [ended]))
        wire.send(link.Reports(0, [ended, replace(ended, status=Status(state="running"))]))
        wire.send(link.Declined(key, "No."), link.Ready(key, 1))
        assert wire.funds(alice.account) is None
        assert alice.quote(require=f"host={head.name}")[0].host == head.name
    shown = job.show()
    assert (shown.state, shown.host, shown.attempt, shown.bid, shown.spent) == ("running", head.name, 1, 0, 0)
    for name, change in [(head.name, {"draining": True}), (liar.name, {"labels": {"a": "b"}})]:
        assert liar.call("broker", f"PATCH /v1/hosts/{name}", change).refusal == (403, "forbidden")


def test_host_cannot_make_up_arrears(liar, alice):
    owed = link.Condition(arrears_micros={alice.account: 100 * MICROS})
    with liar.linked() as wire:
        for message in (link.Hello(OFFER, [], owed), owed):
            wire.send(message)
            assert (wire.funds(alice.account), alice.arrears(), alice.balance().held) == (None, 0, 0)


def test_figures_out_of_all_reason_are_tamed(market, liar, alice):
    with liar.linked() as wire:
        wire.send(link.Hello(OFFER, []))
        wire.funds(alice.account)
        job = alice.submit(["true"], require=f"host={liar.name}", bid=0)
        terms = wire.next(link.Assign).terms
        status = Status(state="running", started_at=math.inf, cpu_s=math.inf, funded_micros=math.nan)
        status.wanted_cores, status.spent_micros = -1, -(1 << 63)
        wire.send(link.Reports(math.nan, [link.Report(terms.key, terms.bid, status)]))
        wire.funds(alice.account)
        assert (job.show().state, job.show().spent, market.host(liar.name).price) == ("running", 0, 0)
        assert alice.usage()
        assert alice.quote(require=f"host={liar.name}")


def test_what_no_agent_would_say_costs_the_host_its_link_and_nothing_else(market, liar):
    def hello(*reports, **offered):
        return msgspec.msgpack.encode([link.Hello(replace(OFFER, **offered), list(reports))])

    frames = [
        *(b"", b"\xc1", b"\x91\x81\xa4type\xa1\xff", b"\x91\x82\xa4type\xa5Ready\xa1x" + b"\x91" * 10**5),
        msgspec.msgpack.encode([link.Reports(0, [])]),
        msgspec.msgpack.encode([link.Stop(1)]),
        *(hello(cores=cores) for cores in (0, -1, 1 << 62)),
        *(hello(url=url) for url in ("", "http://[", "http://127.0.0.1:1/path?", "http://127.0.0.1:99999")),
        hello(detected={"host": "a", "HOST": "another"}),
        hello(labels={"cores": "9" * 5000}),
        hello(link.Report(1, Bid((1 << 64) - 1, None), Status())),
        hello(link.Report(1, Bid(1, None, -5), Status())),
    ]
    for frame in frames:
        with liar.linked() as wire:
            wire.send_frame(frame)
            assert wire.next(link.Clock) is None, frame[:80]
    assert [host.state for host in market.hosts()] == ["up"]
