"""The auditor of the fault tests passes sound evidence, and names each kind of damage to it."""

import msgspec
import pytest

from faults.auditor import Evidence, Listing, Run, Submission, Transfer, audit


def entry(kind, postings, reference="", **more):
    fields = {"kind": kind, "account": "ada", "postings": list(postings.items()), "reference": reference}
    return msgspec.msgpack.encode(fields | more)


def sound():
    """Two tasks run side by side for ten seconds, at a bid of ten micro-credits a second."""
    return Evidence(
        transfers=[Transfer("ada", "k", "bob", 100, "acknowledged"), Transfer("ada", "lost", "bob", 1)],
        submissions=[Submission("a", "ada", "acknowledged", 1, 2, bid_micros=36_000, budget_micros=90)],
        runs=[Run("a", 0, 1, 0, 10, 0), Run("a", 1, 1, 0, 10, 0)],
        listings=[Listing(1, "a", "succeeded", 90, tasks={"succeeded": 2})],
        journal=[
            entry("opening", {"@mint": -1000, "ada": 1000}),
            entry("transfer", {"ada": -100, "bob": 100}, "ada/k"),
            entry("voucher", {"ada": -500, "ada/held": 500}, "v"),
            entry("claim", {"ada/held": -500, "@treasury": 90, "ada": 410}, "v", charged_micros={1: 90}),
        ],
        books={"@mint": -1000, "ada": 810, "bob": 100, "@treasury": 90},
        slack_s=0,
    )


DAMAGE = [
    ("money_not_conserved", lambda e: e.books.update(bob=101)),
    ("money_not_conserved", lambda e: e.journal.append(entry("income", {"ada": 1}))),
    ("negative_balance", lambda e: e.journal.insert(0, e.journal.pop(1))),
    ("still_held", lambda e: e.journal.pop()),
    ("voucher_twice", lambda e: e.journal.append(e.journal[2])),
    ("over_voucher", lambda e: e.journal.append(e.journal[3])),
    ("transfer_lost", lambda e: e.journal.pop(1)),
    ("transfer_twice", lambda e: e.journal.append(e.journal[1])),
    ("transfer_changed", lambda e: setattr(e.transfers[0], "micros", 99)),
    ("transfer_unasked", lambda e: setattr(e.transfers[0], "answer", "refused")),
    ("job_lost", lambda e: e.listings.clear()),
    ("job_twice", lambda e: e.listings.append(Listing(2, "a", "cancelled", 0))),
    ("job_unasked", lambda e: e.submissions.clear()),
    ("job_changed", lambda e: setattr(e.submissions[0], "id", 2)),
    ("job_changed", lambda e: setattr(e.submissions[0], "seen_ended", "failed")),
    ("job_unfinished", lambda e: setattr(e.listings[0], "state", "running")),
    ("false_outcome", lambda e: setattr(e.listings[0], "reason", "cancelled")),
    ("false_outcome", lambda e: setattr(e.listings[0], "reason", "exit_code")),
    ("miscounted", lambda e: setattr(e.runs[1], "task", 0)),
    ("ran_twice", lambda e: e.runs.append(Run("a", 0, 2, 10, 11, 0))),
    ("ran_too_soon", lambda e: setattr(e.submissions[0], "after", ("b",))),
    ("over_budget", lambda e: setattr(e.submissions[0], "budget_micros", 89)),
    ("over_bid", lambda e: setattr(e.submissions[0], "bid_micros", 30_000)),
    ("charged_twice", lambda e: setattr(e.listings[0], "spent_micros", 45)),
    ("charge_without_job", lambda e: setattr(e.submissions[0], "owner", "bob")),
    ("stray", lambda e: setattr(e.runs[0], "ended_s", None)),
    ("stray", lambda e: e.strays.append("A cgroup is left.")),
]


def test_sound_evidence_passes():
    assert audit(sound()) == []


@pytest.mark.parametrize(("rule", "damage"), DAMAGE, ids=[rule for rule, _ in DAMAGE])
def test_damage_is_named(rule, damage):
    damage(evidence := sound())
    assert rule in [finding.rule for finding in audit(evidence)]
