"""The broker's decisions, with jobs of every kind at a host whose messages are damaged."""

import msgspec
from hypothesis import strategies as st

from fuzz.damage import FAULTS, with_faults
from lab import GIB, Lab
from tycoon_broker import quotes
from tycoon_broker.host_views import host_view
from tycoon_broker.vetting import Vetting
from tycoon_core.errors import InvalidInput, TycoonError
from tycoon_core.messages import link
from tycoon_core.messages.cards import CardState, Stranger
from tycoon_core.messages.jobs import STATES
from tycoon_core.messages.specs import Goal, Needs
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Bid

KINDS = [
    {"bid": 3},
    {"array": "1-6", "budget": 5, "retries": 1, "cpus": 0.5},
    {"nodes": 2, "retries": 1},
    {"gpus": 1, "mem_bytes": GIB, "time_s": 600, "preemptible": True},
    {"gpu_mem_bytes": GIB},
    {"deadline": 5000, "time_s": 600},
    {"share": 0.5},
    {"gpus": 2, "time_s": 60, "urgency": "high"},
]
LIES = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99), FAULTS), min_size=1, max_size=4)
"""Each is a kind of message, which attempt and state it is about, and its faults."""


def _message(lab, kind, choice):
    book = lab.life.books.hosts["liar"]
    keys = [*book.stakes, *lab.life.books.hosts["honest"].stakes, 0]
    key, state = keys[choice % len(keys)], STATES[choice // len(keys) % len(STATES)]
    status = Status(state=state, reason="preempted" if choice % 7 == 0 else None)
    for field in msgspec.structs.fields(status):
        if field.name not in ("state", "reason", "detail"):
            setattr(status, field.name, 2.0 if "float" in str(field.type) else 2)
    bid = Bid(1 << 60, None, 5, [None, Goal(deadline=9000.0), Goal(share=1.0, max_price=2.0)][choice % 3])
    report = link.Report(key, bid, status)
    cards = [CardState("liar-0", 0.5, 1, 2.0, (Stranger(1, "a", "b", 2),) * (choice % 2))]
    condition = link.Condition(cards, {"ada": 5}, 1)
    others = [
        link.Hello(book.offer, [report], condition),
        link.Hello(book.offer, []),
        condition,
        link.Declined(key, "No.", bool(choice % 2)),
        link.Ready(key, 5),
    ]
    return others[kind] if kind < len(others) else link.Reports(3.0, [report])


def tell(lies):
    lab = Lab()
    vetting, roster = Vetting(lab.life), lab.roster
    liar = lab.connect("liar", cores=8, mem_gib=8, gpus=(8, 8))
    lab.connect("honest", cores=2)
    jobs = [lab.submit(**options) for options in KINDS]
    if lies[0][1] % 2:
        lab.answer()
    lab.run(1)
    for kind, choice, faults in lies:
        try:
            data = with_faults(_message(lab, kind, choice), faults)
            message = vetting.vet("liar", msgspec.msgpack.decode(data, type=link.FromHost))
        except (InvalidInput, msgspec.DecodeError):
            continue
        if isinstance(message, link.Hello):
            roster.on_hello("liar", message, liar)
        else:
            getattr(roster, f"on_{type(message).__name__.lower()}")("liar", message)
        lab.store.sync()
        lab.tick(20)
        vetting.note_tenants()
        lab.broker.on_standings()
        _look(lab, jobs)
    roster.on_revoked("liar")
    lab.store.sync()


def _look(lab, jobs):
    shown = [host_view(lab.roster, book, lab.now) for book in lab.life.books.hosts.values()]
    shown += [lab.why(job) for job in jobs]
    for needs in (Needs(time_s=60), Needs(gpu_mem_bytes=GIB), Needs(array="1-9")):
        try:
            shown += quotes.quote(lab.life, lab.broker, "bob", needs)
        except TycoonError:
            continue
    for each in shown:  # JSON has no NaN, so one would come back as a null.
        msgspec.json.decode(msgspec.json.encode(each), type=type(each))
