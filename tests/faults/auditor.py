"""Judges a run with faults from evidence alone, once the faults have stopped and the cluster has settled.

It imports nothing from Tycoon, so that a mistake there cannot hide itself. Jobs are known by their names,
which must be unique, because a client that got no answer has no id.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

Answer = Literal["acknowledged", "refused", "unknown"]
"""A request is `refused` only if no try of it can have been applied."""
_MINT = "@mint"
_MINTING = ("opening", "income", "rebalance")
_ENDED = ("succeeded", "failed", "cancelled")


@dataclass
class Transfer:
    """What a client asked for under one idempotency key, and what it was told."""

    sender: str
    key: str
    to: str
    micros: int
    answer: Answer = "unknown"


@dataclass
class Submission:
    """`bid_micros` (an hour) and `budget_micros` are the highest ever asked for; an urgency has no bid.

    `tasks` counts an array's tasks or a gang's ranks. `may_be_preempted` lifts the limit on runs.
    `after` names the jobs that must have succeeded first. `seen_ended` is an end that a client was shown.
    """

    name: str
    owner: str
    answer: Answer = "unknown"
    id: int | None = None
    tasks: int = 1
    retries: int = 0
    bid_micros: int | None = None
    budget_micros: int | None = None
    may_be_preempted: bool = False
    after: tuple[str, ...] = ()
    cancel: Answer | None = None
    seen_ended: str | None = None


@dataclass
class Run:
    """A process that really started. Times are on one clock that never jumps; `ended_s` may be too late.

    `exit_code` is None if it was killed.
    """

    name: str
    task: int | None
    attempt: int
    started_s: float
    ended_s: float | None = None
    exit_code: int | None = None


@dataclass
class Listing:
    """A job as the broker shows it at the end. `tasks` counts an array's or a gang's by state."""

    id: int
    name: str
    state: str
    spent_micros: int
    reason: str | None = None
    exit_code: int | None = None
    tasks: dict[str, int] | None = None


@dataclass
class Evidence:
    """`journal` has the raw entries from the first, and `books` the stored balances of the same instant.

    `strays` describes whatever was left at a host. `slack_s` is how much longer than its process an attempt
    may be billed for.
    """

    transfers: list[Transfer] = field(default_factory=list)
    submissions: list[Submission] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    journal: list[bytes] = field(default_factory=list)
    books: dict[str, int] = field(default_factory=dict)
    strays: list[str] = field(default_factory=list)
    slack_s: float = 1.5


class Finding(NamedTuple):
    rule: str
    detail: str


def audit(evidence):
    """Every broken rule, or nothing."""
    entries = [msgspec.msgpack.decode(data) for data in evidence.journal]
    findings = [
        *_check_books(entries, evidence.books),
        *_check_vouchers(entries),
        *_check_transfers(entries, evidence.transfers),
        *_check_jobs(entries, evidence),
        *(("stray", stray) for stray in evidence.strays),
    ]
    return [Finding(*finding) for finding in findings]


def _check_books(entries, stored):
    books = Counter()
    for number, entry in enumerate(entries, 1):
        if total := sum(micros for _, micros in entry["postings"]):
            yield "money_not_conserved", f"Entry {number} adds up to {total}."
        for book, micros in entry["postings"]:
            books[book] += micros
            if book == _MINT and entry["kind"] not in _MINTING:
                yield "money_not_conserved", f"Entry {number}, a {entry['kind']}, touches the mint."
            if book != _MINT and books[book] < 0:
                yield "negative_balance", f"Entry {number} leaves {book} with {books[book]}."
    for book in sorted(books.keys() | stored.keys()):
        if books[book] != stored.get(book, 0):
            yield (
                "money_not_conserved",
                f"{book} has {stored.get(book, 0)}, and the journal says {books[book]}.",
            )
        if book.endswith("/held") and books[book]:
            yield "still_held", f"{book} still has {books[book]}."


def _check_vouchers(entries):
    left = {}
    for number, entry in enumerate(entries, 1):
        postings, voucher = Counter(dict(entry["postings"])), entry.get("reference")
        held = postings[f"{entry['account']}/held"]
        if entry["kind"] == "voucher":
            if voucher in left:
                yield "voucher_twice", f"Entry {number} issues {voucher} again."
            left[voucher] = held
        elif entry["kind"] in ("claim", "expiry"):
            left[voucher] = left.get(voucher, 0) + held
            if left[voucher] < 0:
                yield "over_voucher", f"Entry {number} pays more than {voucher} held."
            if -held - postings[entry["account"]] != sum(entry.get("charged_micros", {}).values()):
                yield "money_not_conserved", f"Entry {number} takes other than what it charges to jobs."


def _check_transfers(entries, transfers):
    applied = defaultdict(list)
    for entry in entries:
        if entry["kind"] == "transfer":
            applied[entry["reference"]].append(dict(entry["postings"]))
    for transfer in transfers:
        name = f"{transfer.sender}/{transfer.key}"
        found = applied.pop(name, [])
        yield from _check_once("transfer", name, transfer.answer, len(found))
        if any(each != {transfer.sender: -transfer.micros, transfer.to: transfer.micros} for each in found):
            yield "transfer_changed", f"{name} moved {found}, not {transfer.micros} to {transfer.to}."
    for name in applied:
        yield "transfer_unasked", f"Nobody asked for {name}."


def _check_once(what, name, answer, times):
    if times > 1:
        yield f"{what}_twice", f"{name} is there {times} times."
    elif answer == "acknowledged" and not times:
        yield f"{what}_lost", f"{name} was acknowledged, and is not there."
    elif answer == "refused" and times:
        yield f"{what}_unasked", f"{name} was refused, and is there."


def _check_jobs(entries, evidence):
    listed, runs, charges = defaultdict(list), defaultdict(list), Counter()
    for listing in evidence.listings:
        listed[listing.name].append(listing)
    for run in evidence.runs:
        runs[run.name].append(run)
    for entry in entries:
        for job_id, micros in entry.get("charged_micros", {}).items():
            charges[entry["account"], job_id] += micros
    for asked in evidence.submissions:
        found, own = listed.pop(asked.name, []), runs[asked.name]
        yield from _check_once("job", asked.name, asked.answer, len(found))
        yield from _check_runs(asked, own, runs)
        if own and not found:
            yield "job_lost", f"{asked.name} ran, and is not there."
        for listing in found[:1]:
            yield from _check_outcome(asked, listing, own)
            charged = charges.pop((asked.owner, listing.id), 0)
            yield from _check_charge(asked, listing, own, charged, evidence.slack_s)
    for name in listed:
        yield "job_unasked", f"Nobody asked for {name}."
    for (account, job_id), micros in charges.items():
        yield "charge_without_job", f"{account} paid {micros} for job {job_id}, which is not one of its own."


def _check_runs(asked, runs, by_name):
    for (task, attempt), times in Counter((run.task, run.attempt) for run in runs).items():
        if times > 1:
            yield "ran_twice", f"Attempt {attempt} at task {task} of {asked.name} ran {times} times."
    for task, times in Counter(run.task for run in runs).items():
        if times > asked.retries + 1 and not asked.may_be_preempted:
            yield "ran_twice", f"Task {task} of {asked.name} ran {times} times, with {asked.retries} retries."
    for run in runs:
        if run.ended_s is None:
            yield "stray", f"Attempt {run.attempt} at task {run.task} of {asked.name} still runs."
    began_s = min((run.started_s for run in runs), default=None)
    for name in asked.after if runs else ():
        if not any(run.exit_code == 0 and run.started_s <= began_s for run in by_name[name]):
            yield "ran_too_soon", f"{asked.name} ran before {name} had succeeded."


def _check_outcome(asked, listing, runs):
    name, state = asked.name, listing.state
    if asked.id not in (None, listing.id):
        yield "job_changed", f"{name} was job {asked.id}, and is job {listing.id}."
    if state not in _ENDED:
        yield "job_unfinished", f"{name} is still {state} ({listing.reason})."
    if asked.seen_ended not in (None, state):
        yield "job_changed", f"{name} was shown as {asked.seen_ended}, and is {state}."
    if listing.reason == "cancelled" and asked.cancel in (None, "refused"):
        yield "false_outcome", f"{name} is cancelled, which nobody asked for."
    counts = listing.tasks or {state: 1}
    succeeded, truly = counts.get("succeeded", 0), len({run.task for run in runs if run.exit_code == 0})
    if sum(counts.values()) != asked.tasks or succeeded > truly:
        yield "miscounted", f"{name} counts {counts} of {asked.tasks} tasks; {truly} really succeeded."
    if state == "succeeded" and succeeded != asked.tasks:
        yield "miscounted", f"{name} has succeeded with {counts}."
    if listing.reason == "exit_code" and listing.exit_code not in [run.exit_code for run in runs]:
        yield "false_outcome", f"No process of {name} exited with {listing.exit_code}."


def _check_charge(asked, listing, runs, charged, slack_s):
    if asked.budget_micros is not None and charged > asked.budget_micros:
        yield "over_budget", f"{asked.name} paid {charged} with a budget of {asked.budget_micros}."
    if asked.bid_micros is not None and all(run.ended_s is not None for run in runs):
        seconds = _running_s(runs) + slack_s * len(runs)
        if charged > (most := round(asked.bid_micros * seconds / 3600)):
            yield "over_bid", f"{asked.name} paid {charged}, and its bid comes to {most} in {seconds:.1f} s."
    # The broker may never hear all that a lost attempt spent, but here none was lost.
    if listing.state == "succeeded" and len(runs) == asked.tasks and charged > listing.spent_micros:
        yield "charged_twice", f"{asked.name} paid {charged}, and shows {listing.spent_micros}."


def _running_s(runs):
    """The time in which any of them ran, since all of a job's tasks and attempts share one bid."""
    total_s, until_s = 0.0, float("-inf")
    for run in sorted(runs, key=lambda run: run.started_s):
        ended_s = max(until_s, run.ended_s)
        total_s, until_s = total_s + ended_s - max(until_s, run.started_s), ended_s
    return total_s
