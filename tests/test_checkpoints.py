"""Pruning the journal on a real Redis: the audit says what a full replay would, and tampering still shows."""

import asyncio
import contextlib
import itertools
import random
import time

import msgspec
import pytest

from keeping import Books, running_redis
from tycoon_bank import journal, pruning
from tycoon_bank.audit import Auditor
from tycoon_bank.balances import MINT
from tycoon_bank.journal import Charter
from tycoon_bank.pruning import Mark
from tycoon_bank.records import Checkpoint, Entry
from tycoon_core.errors import Conflict, TycoonError
from tycoon_core.messages.accounts import AccountChange, Member, NewAccount
from tycoon_core.messages.settlement import Claim, VoucherRequest
from tycoon_core.money import MICROS
from tycoon_core.signing import Key

KEEP_S = 100_000
YEAR_S = 365 * 86400
PEOPLE = ["alice", "bob", "carol", "dave"]
FIXED_KEYS = {"format", "fence", "running_s:journal", "head", "checkpoint", "charter"}
FIXED_KEYS |= {"accounts", "books", "holds"}
HOST = "host:lab"
encode = msgspec.msgpack.encode
replace = msgspec.structs.replace


@pytest.fixture(scope="module")
def server():
    with running_redis() as server:
        yield server


class Busy(Books):
    """A bank with seeded traffic, and a copy of every entry that it ever made."""

    def __init__(self, server, seed=0, keep_s=KEEP_S):
        super().__init__(server.url, keep_s)
        self.dice, self.now, self.entries = random.Random(seed), 1.8e9, []

    async def trade(self, steps=30):
        ledger = self.ledger
        if not ledger.accounts:
            ledger.enrol(Member(HOST, "host", bytes(32)), self.now)
            for name in PEOPLE:
                ledger.open_account(NewAccount(name=name, public_key=bytes(32), balance=100), self.now)
            self.save()
        for _ in range(steps):
            self.now += self.dice.choice([0.5, 60, 30_000])
            with contextlib.suppress(TycoonError):
                self._step(*self.dice.sample(PEOPLE, 2), self.dice.randrange(1, 5 * MICROS))
            self.save()
        await self.store.commit()

    def save(self):
        self.entries += map(encode, self.ledger.entries)
        self.journal.save()

    def _step(self, one, other, micros):
        ledger, dice, now = self.ledger, self.dice, self.now
        match dice.choices(range(8), [6, 4, 8, 1, 1, 1, 1, 0.5])[0]:
            case 0:
                ledger.transfer(one, other, micros, "id", "tea", now)
            case 1:
                ledger.issue_voucher(VoucherRequest(dice.randbytes(16).hex(), one, HOST, micros), now)
            case 2 if ledger.holds:
                hold, job = ledger.holds[dice.choice(sorted(ledger.holds))], dice.randrange(3)
                charged = {job: hold.paid_micros.get(job, 0) + hold.left_micros // 3}
                ledger.settle(HOST, Claim(hold.voucher.id, charged, dice.random() < 0.2), now)
            case 3:
                ledger.expire_vouchers(now)
            case 4:
                ledger.change_account(one, AccountChange(public_key=dice.randbytes(32), income=7), now)
            case 5:
                ledger.set_owner(HOST, one, now)
            case 6:
                self.journal.record_charter(Charter(changed_by=one), now)
            case 7:
                ledger.close_account(one, other, now)

    async def prune_all(self):
        await self.sweep(KEEP_S / 10)
        await self.sweep(KEEP_S)

    async def statement(self, name, limit=10_000):
        info = self.ledger.info(name, self.now)
        statement = await self.journal.statements.read(self.ledger, info, limit, self.now)
        amounts = [statement.earlier, *(line.credits for line in statement.lines)]
        assert sum(round(credits * MICROS) for credits in amounts) == round(
            self.ledger.info(name, self.now).balance * MICROS
        )
        return statement

    async def check(self):
        """The audit finds what a replay from the first entry does."""
        report, whole = await self.pruner.audit(), Auditor()
        for entry in self.entries:
            whole.replay(entry)
        assert report.problems == []
        assert report.checkpoint + report.replayed == report.entries == len(self.entries)
        assert report.replayed == await self.store.read("LLEN", "journal")
        from_start = replace(report, replayed=report.entries, checkpoint=0, checkpoint_at=None)
        assert from_start == whole.report(await self.snapshot(), len(self.entries))
        return report


@pytest.mark.parametrize("seed", range(6))
def test_audit_and_statements_agree_with_a_full_replay_through_prunes_and_restarts(server, seed):
    async def scenario():
        bank, running_s, made = Busy(server, seed), 0, []
        for _ in range(3):
            async with bank:
                for _ in range(4):
                    await bank.trade()
                    before = [(await bank.statement(name)).lines for name in PEOPLE]
                    made += [running_s] * (len(bank.entries) - len(made))
                    running_s += (passed_s := bank.dice.choice([10, KEEP_S / 3, KEEP_S / 2]))
                    await bank.sweep(passed_s)
                    report = await bank.check()
                    assert all(running_s - at >= KEEP_S for at in made[: report.checkpoint])
                    for name, lines in zip(PEOPLE, before, strict=True):
                        kept = [line for line in lines if line.at > (report.checkpoint_at or 0)]
                        # The last line may be income that is due, which has no entry to be pruned with.
                        assert (await bank.statement(name)).lines[: len(kept)] == kept
        async with bank:
            await bank.prune_all()
            assert (await bank.check()).replayed == 0
            assert await bank.keys() <= FIXED_KEYS

    asyncio.run(scenario())


def test_a_crash_at_any_step_of_pruning_loses_nothing_and_leaves_nothing(server, monkeypatch):
    monkeypatch.setattr(journal, "_PAGE", 16)

    class Crash(Exception):
        pass

    def crash_at(store, step):
        steps = itertools.count()

        def counted(call):
            async def or_crash(*words):
                if next(steps) == step:
                    raise Crash
                return await call(*words)

            return or_crash

        for name in ("read", "read_script", "commit"):
            setattr(store, name, counted(getattr(store, name)))

    async def survives(step):
        crashed = True
        async with Busy(server) as bank:
            await bank.trade(15)
            await bank.sweep()
            crash_at(bank.store, step)
            with contextlib.suppress(Crash):
                await bank.sweep(KEEP_S)
                crashed = False
        async with bank:
            await bank.check()
            await bank.statement("alice")
            await bank.prune_all()
            assert (await bank.check()).replayed == 0
            assert await bank.keys() <= FIXED_KEYS
        return crashed

    steps = next(step for step in range(100) if not asyncio.run(survives(step)))
    assert steps > 10


def test_audits_and_trade_go_on_during_pruning(server, monkeypatch):
    monkeypatch.setattr(journal, "_PAGE", 8)

    async def scenario():
        async with Busy(server) as bank:

            async def prune():
                for _ in range(8):
                    await bank.trade(10)
                    await bank.sweep(KEEP_S / 3)

            await bank.trade()
            pruning, checkpoints = asyncio.create_task(prune()), set()
            while not pruning.done():
                report, _ = await asyncio.gather(bank.pruner.audit(), bank.trade(1))
                assert report.problems == []
                checkpoints.add(report.checkpoint)
            await pruning
            await bank.check()
            assert len(checkpoints) > 2

    asyncio.run(scenario())


@pytest.mark.parametrize("keep_s", [KEEP_S, 0])
def test_a_long_journal_is_pruned_early_but_its_statements_are_not(server, monkeypatch, keep_s):
    monkeypatch.setattr(pruning, "MOST_ENTRIES", 40)

    async def scenario():
        async with Busy(server, keep_s=keep_s) as bank:
            for _ in range(10):
                await bank.trade(10)
                await bank.sweep()
            report = await bank.check()
            assert (40 <= report.replayed < 80 < report.entries) if keep_s else not report.checkpoint
            assert [(await bank.statement(name)).earlier for name in PEOPLE] == [0] * len(PEOPLE)
            await bank.prune_all()
            assert (await bank.keys() <= FIXED_KEYS) == bool(keep_s)

    asyncio.run(scenario())


@pytest.mark.parametrize("moves_at_read", [0, 1])
def test_a_line_that_moves_while_it_is_being_pruned_is_kept(server, moves_at_read):
    async def scenario():
        async with Busy(server) as bank:
            await bank.trade(0)
            bank.ledger.issue_voucher(VoucherRequest("a" * 32, "bob", HOST, 9 * MICROS), bank.now)

            def charge(credits):
                bank.ledger.settle(HOST, Claim("a" * 32, {1: credits * MICROS}, False), bank.now + credits)
                bank.save()

            async def read_then_charge(script, keys, *words):
                found = await read(script, keys, *words)
                if "statement:bob" in keys and next(reads) == moves_at_read:
                    charge(3)
                return found

            reads = itertools.count()
            charge(1)
            await bank.sweep()
            read, bank.store.read_script = bank.store.read_script, read_then_charge
            await bank.sweep(KEEP_S)
            del bank.store.read_script
            assert (await bank.check()).checkpoint
            assert [line.credits for line in (await bank.statement("bob")).lines if line.job] == [-3]

    asyncio.run(scenario())


def forge(bank, older, stored):
    checkpoint = journal.unseal(stored, Checkpoint, bank.key.public)
    books = checkpoint.books | {"bob": "1"}
    return "SET", "checkpoint", encode(Key.generate().sign(replace(checkpoint, books=books)))


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (forge, "checkpoint is not signed"),
        (lambda bank, older, stored: ("SET", "checkpoint", stored.replace(b"bob", b"eve")), "not signed"),
        (lambda bank, older, stored: ("SET", "checkpoint", b"\xc1"), "checkpoint is not signed"),
        (lambda bank, older, stored: ("SET", "checkpoint", older), "not the one that the bank signed"),
        (lambda *_: ("DEL", "checkpoint"), "not the one that the bank signed"),
        (lambda *_: ("LPOP", "journal"), "not the one that the bank signed"),
        (lambda *_: ("DEL", "journal"), "not the one that the bank signed"),
        (lambda *_: ("HINCRBY", "books", "bob", 1), "stored balance of bob"),
    ],
)
def test_audit_catches_tampering_with_a_checkpoint_or_what_follows_it(server, tamper, problem):
    async def scenario():
        async with Busy(server) as bank:
            checkpoints = []
            for _ in range(2):
                await bank.trade(5)
                await bank.prune_all()
                checkpoints.append(await bank.store.read("GET", "checkpoint"))
            await bank.trade(5)
            await bank.check()
            bank.store.write(*tamper(bank, *checkpoints))
            assert problem in " ".join((await bank.pruner.audit()).problems)
            await bank.prune_all()
            assert problem in " ".join((await bank.pruner.audit()).problems)

    asyncio.run(scenario())


def reword(bank):
    bank.store.write("LSET", "journal", 1, bank.entries[1].replace(b"alice", b"alize"))


def test_audit_replays_only_what_is_new_and_still_catches_a_change_to_the_rest(server, monkeypatch):
    replayed, replay = [], Auditor.replay
    monkeypatch.setattr(Auditor, "replay", lambda self, data: (replayed.append(data), replay(self, data)))

    async def scenario():
        async with Busy(server) as bank:
            for _ in range(2):
                await bank.trade(5)
                assert (await bank.pruner.audit()).ok
            assert replayed == bank.entries
            reword(bank)
            assert "not the one that the bank signed" in " ".join((await bank.pruner.audit()).problems)

    asyncio.run(scenario())


def mint_in_a_transfer(bank):
    """As a fault in the bank itself would, under its own signature."""
    bank.ledger._post(Entry("transfer", bank.now, "bob", [(MINT, -1), ("bob", 1)], other="alice"))
    bank.save()


@pytest.mark.parametrize("spoil", [reword, mint_in_a_transfer])
def test_entries_with_a_fault_get_no_checkpoint(server, spoil, caplog):
    async def scenario():
        async with Busy(server) as bank:
            await bank.trade(5)
            spoil(bank)
            await bank.store.commit()
            lines = await bank.store.read("ZCARD", "statement:alice")
            await bank.prune_all()
            report = await bank.pruner.audit()
            assert (report.ok, report.replayed) == (False, len(bank.entries))
            assert await bank.store.read("ZCARD", "statement:alice") == lines > 0

    asyncio.run(scenario())
    assert "not being pruned" in caplog.text


def test_a_forged_mark_prunes_nothing_and_holds_nothing_up(server):
    async def scenario():
        async with Busy(server) as bank:
            await bank.trade(5)
            mark = Mark(bank.journal.length, bank.journal.digest, -YEAR_S)
            bank.store.write("RPUSH", "marks", encode(Key.generate().sign(mark)))
            await bank.sweep()
            assert not (await bank.check()).checkpoint
            await bank.prune_all()
            assert not (await bank.check()).replayed

    asyncio.run(scenario())


def test_bank_does_not_start_on_a_forged_checkpoint(server):
    async def scenario():
        async with Busy(server) as bank:
            await bank.trade(5)
            bank.store.write("SET", "checkpoint", encode(Key.generate().sign(Checkpoint())))
            await bank.store.commit()
            with pytest.raises(Conflict, match="checkpoint is not signed"):
                await bank.load()

    asyncio.run(scenario())


@pytest.mark.parametrize(("jump_s", "keep_s"), [(2 * YEAR_S, KEEP_S), (-2 * YEAR_S, KEEP_S), (0, 0)])
def test_neither_a_clock_jump_nor_keeping_for_ever_prunes_anything(server, monkeypatch, jump_s, keep_s):
    async def scenario():
        async with Busy(server, keep_s=keep_s) as bank:
            await bank.trade(10)
            await bank.sweep()
            bank.now += jump_s
            monkeypatch.setattr(time, "time", lambda: bank.now)
            await bank.trade(10)
            await bank.sweep(KEEP_S / 2 if keep_s else 100 * YEAR_S)
        async with bank:
            await bank.sweep()
            assert not (await bank.check()).checkpoint
            assert "opening" in [line.kind for line in (await bank.statement("bob")).lines]

    asyncio.run(scenario())


def test_a_statement_shows_income_that_is_due_without_making_an_entry(server):
    async def scenario():
        async with Busy(server) as bank:
            await bank.trade(0)
            bank.ledger.pay_income("bob", bank.now + 36)
            bank.save()
            await bank.store.commit()
            bank.now += 72
            for limit, lines in [(1, [("income", 2)]), (5, [("opening", 100), ("income", 2)])]:
                statement = await bank.statement("bob", limit)
                assert [(line.kind, line.credits) for line in statement.lines] == lines
            assert bank.ledger.books["bob"] == 101 * MICROS
            await bank.check()

    asyncio.run(scenario())
