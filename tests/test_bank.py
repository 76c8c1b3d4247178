"""The real bank on a real Redis: money moves once, and tampering shows."""

import asyncio
import contextlib
import secrets
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import msgspec
import pytest
import redis

import tycoon
from harness import Cluster, eventually, running_cluster
from tycoon.home import Home
from tycoon.session import Session
from tycoon.transport import Transport
from tycoon_bank.audit import decode_entry
from tycoon_bank.journal import chain
from tycoon_bank.records import Account
from tycoon_cli.cluster import redis_server, settings
from tycoon_core import routes, tokens
from tycoon_core.messages.settlement import BatchReceipt, Claim, Receipt, Voucher, VoucherRequest
from tycoon_core.money import MICROS
from tycoon_core.signing import Key, Signed, peek, verify

encode = msgspec.msgpack.encode
replace = msgspec.structs.replace


@pytest.fixture(scope="module")
def bank():
    """A cluster with no jobs, so that only the test moves money."""
    with running_cluster("--cpus", "1") as cluster:
        yield cluster


@pytest.fixture
def local(bank):
    return settings.load(Home(bank.home))


@pytest.fixture
def alice(bank):
    return bank.user(income=0, balance=100)


@pytest.fixture
def bob(bank):
    return bank.user(income=0, balance=0)


def balances(*clients):
    return [client.balance().balance for client in clients]


def test_transfer_applies_once_per_key_even_across_a_crash(bank, alice, bob):
    first = alice.transfer(bob.account, 10, idempotency_key="rent")
    assert alice.transfer(bob.account, 10, idempotency_key="rent") == first
    bank.kill("bank", "redis")
    bank.cli("up")
    assert alice.transfer(bob.account, 10, idempotency_key="rent") == first
    with pytest.raises(tycoon.Conflict, match="different request"):
        alice.transfer(bob.account, 11, idempotency_key="rent")
    assert balances(alice, bob) == [90, 10]
    bob.transfer(alice.account, 1, idempotency_key="rent")
    assert balances(alice, bob) == [91, 9]


def test_concurrent_repeats_of_a_transfer_apply_once(alice, bob):
    with ThreadPoolExecutor(16) as pool:
        done = pool.map(lambda n: alice.transfer(bob.account, 1, idempotency_key=f"k{n // 16}"), range(160))
        assert len({transfer.entry for transfer in done}) == 10
    assert balances(alice, bob) == [90, 10]


def test_concurrent_transfers_never_overdraw(alice, bob):
    with ThreadPoolExecutor(16) as pool:
        attempts = [pool.submit(alice.transfer, bob.account, 7) for _ in range(30)]
    refusals = [type(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert refusals == [tycoon.InsufficientFunds] * 16
    assert balances(alice, bob) == [2, 98]


def test_refused_transfer_moves_nothing_and_does_not_use_up_its_key(alice, bob):
    refusals = [
        (bob.account, 100.000001, tycoon.InsufficientFunds),
        ("no-such-account", 1, tycoon.NotFound),
        (alice.account, 1, tycoon.InvalidInput),
    ]
    for to, credits, refusal in refusals:
        with pytest.raises(refusal):
            alice.transfer(to, credits, idempotency_key="k")
    alice.transfer(bob.account, 100, idempotency_key="k")
    assert balances(alice, bob) == [0, 100]


def test_batch_applies_once_and_has_a_receipt_for_each_of_its_entries(bank, local, alice, bob):
    carol = bank.user(income=0, balance=0)
    rows = [(bob.account, 1), (carol.account, 2, "prize"), (bob.account, 3)]
    batch = alice.transfer_many(rows, memo="tea", idempotency_key="k")

    async def repeat():
        async with tycoon.AsyncClient(home=bank.home, account=alice.account) as market:
            return await market.transfer_many(rows, memo="tea", idempotency_key="k")

    assert asyncio.run(repeat()) == batch
    with pytest.raises(tycoon.Conflict, match="different request"):
        alice.transfer_many(rows[:2], memo="tea", idempotency_key="k")
    assert balances(alice, bob, carol) == [94, 4, 2]
    lines = [(line.other, line.credits, line.memo) for line in alice.statement(limit=3).lines]
    assert lines == [(bob.account, -1, "tea"), (carol.account, -2, "prize"), (bob.account, -3, "tea")]
    receipt = verify(batch.receipt, BatchReceipt, local.key("bank").public)
    with redis.Redis.from_url(bank.service("redis")["url"]) as store:
        journal = store.lrange(f"tycoon:{local.cluster}:bank:journal", 0, receipt.entry - 1)
    assert reduce(chain, journal, b"") == receipt.digest
    entries = [decode_entry(journal[each.entry - 1]) for each in batch.transfers]
    assert receipt.transfers == [
        (each.entry, each.id, entry.postings) for each, entry in zip(batch.transfers, entries, strict=True)
    ]
    assert [entry.reference for entry in entries] == [f"{alice.account}/k {index}" for index in range(3)]


def test_batch_with_a_refused_transfer_moves_nothing(alice, bob):
    refusals = [
        ([(bob.account, 50.5)], tycoon.InsufficientFunds, "less than 100.50"),
        ([("nobody", 1)], tycoon.NotFound, "nobody"),
        ([(alice.account, 1)], tycoon.InvalidInput, "itself"),
        ([("carol", -1)], tycoon.InvalidInput, "amount for carol"),
        (["carol"], tycoon.InvalidInput, "not 'carol'"),
        ([(bob.account, 0.01)] * 1000, tycoon.InvalidInput, "1 to 1,000"),
    ]
    for rows, refusal, cause in refusals:
        with pytest.raises(refusal, match=cause):
            alice.transfer_many([(bob.account, 50), *rows], idempotency_key="k")
    alice.transfer_many({bob.account: 1}, idempotency_key="k")
    assert balances(alice, bob) == [99, 1]


def test_largest_batches_that_share_a_sync_are_stored_whole(alice, bob):
    rows = [(bob.account, 0.001, "🙂" * 200)] * 1000
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(alice.transfer_many, [rows] * 4))
    assert balances(alice, bob) == [96, 4]
    assert alice.audit().problems == []


@pytest.mark.parametrize("limit", [1, 3, 50])
def test_statement_adds_up_to_the_balance(bank, bob, limit):
    earner = bank.user(income=3600, balance=50)
    for credits in (0.1, 0.2, 0.000001):
        earner.transfer(bob.account, credits, memo="tea")
    statement = earner.statement(limit=limit)
    micros = [
        round(credits * MICROS) for credits in (statement.earlier, *(x.credits for x in statement.lines))
    ]
    assert sum(micros) == round(statement.account.balance * MICROS)
    assert len(statement.lines) <= limit
    assert (statement.earlier == 0) == (limit == 50)
    received = [(line.credits, line.other, line.memo) for line in bob.statement().lines]
    assert received == [(credits, earner.account, "tea") for credits in (0.1, 0.2, 0.000001)]


def test_receipt_verifies_with_the_banks_key_alone(local, alice, bob):
    transfer = alice.transfer(bob.account, 2.5)
    receipt = verify(transfer.receipt, Receipt, local.key("bank").public)
    assert (receipt.entry, receipt.reference) == (transfer.entry, transfer.id)
    assert receipt.postings == [(alice.account, -2_500_000), (bob.account, 2_500_000)]
    altered = replace(transfer.receipt, payload=encode(replace(receipt, postings=[])))
    with pytest.raises(tycoon.Forbidden):
        verify(altered, Receipt, local.key("bank").public)


class Books:
    """The bank's data, as someone with access to Redis has it."""

    def __init__(self, cluster, local):
        self.redis = redis.Redis(unix_socket_path=str(cluster.home / settings.REDIS_SOCKET))
        self.keys = [
            f"tycoon:{local.cluster}:bank:{name}" for name in ("books", "accounts", "journal", "head")
        ]
        self.balances, self.accounts, self.journal, self.head = self.keys

    @contextlib.contextmanager
    def restored(self):
        with self.redis:
            before = {key: self.redis.dump(key) for key in self.keys}
            try:
                yield self
            finally:
                for key, data in before.items():
                    self.redis.restore(key, 0, data, replace=True)

    def raise_balance(self, name):
        self.redis.hincrby(self.balances, name, 1)

    def garble_balance(self, name):
        self.redis.hset(self.balances, name, "plenty")

    def swap_key(self, name):
        account = msgspec.msgpack.decode(self.redis.hget(self.accounts, name), type=Account)
        account.member = replace(account.member, public_key=Key.generate().public)
        self.redis.hset(self.accounts, name, encode(account))

    def garble_account(self, name):
        self.redis.hset(self.accounts, name, b"\xc1")

    def reword_entry(self, _):
        self.redis.lset(self.journal, -1, self.redis.lindex(self.journal, -1).replace(b"loan", b"gift"))

    def drop_entry(self, _):
        self.redis.rpop(self.journal)

    def rewrite_history(self, name):
        """With every hash made right again: all that is missing is the bank's signature."""
        self.reword_entry(name)
        head = peek(msgspec.msgpack.decode(self.redis.get(self.head), type=Signed), Receipt)
        digest = reduce(chain, self.redis.lrange(self.journal, 0, -1), b"")
        self.redis.set(self.head, encode(Key.generate().sign(replace(head, digest=digest))))


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (Books.raise_balance, "stored balance"),
        (Books.garble_balance, "unreadable"),
        (Books.swap_key, "stored key"),
        (Books.garble_account, "unreadable"),
        (Books.reword_entry, "not the one that the bank signed"),
        (Books.drop_entry, "not the one that the bank signed"),
        (Books.rewrite_history, "not signed by the bank"),
    ],
)
def test_audit_catches_tampering(bank, local, alice, bob, tamper, problem):
    alice.transfer(bob.account, 1, memo="loan")
    with Books(bank, local).restored() as books:
        tamper(books, bob.account)
        report = alice.audit()
    assert not report.ok
    assert problem in " ".join(report.problems)
    assert alice.audit().ok


def test_restarted_bank_does_not_put_its_signature_on_a_forged_journal(bank, local, alice, bob):
    alice.transfer(bob.account, 1, memo="loan")
    bank.kill("bank")
    with Books(bank, local).restored() as books:
        books.rewrite_history(bob.account)
        refused = bank.cli("up", check=False)
    bank.cli("up")
    assert refused.returncode
    assert b"not signed by the bank" in refused.stderr


class Settlement:
    """Plays the broker and the host, with their real keys, around one voucher for 10 credits."""

    def __init__(self, local, account):
        self.local, self.host_key = local, local.key("agent")
        self.request = VoucherRequest(secrets.token_hex(16), account, local.audience("agent"), 10 * MICROS)
        self.voucher = self.call("broker", routes.VOUCHER, self.request)

    def call(self, service, route, message):
        name = tokens.BROKER_PRINCIPAL if service == "broker" else self.local.audience(service)
        session = Session(self.local.cluster, name, self.local.key(service), {"bank": self.local.url("bank")})
        with contextlib.closing(Transport()) as transport:
            return transport.run(session.call("bank", route, message))

    def claim(self, credits, final=False):
        return Claim(self.request.id, {1: credits * MICROS}, final)

    def settle(self, credits, final=False):
        return self.call("agent", routes.CLAIM, self.host_key.sign(self.claim(credits, final)))

    def refusal(self, signed, service="agent"):
        with pytest.raises(tycoon.TycoonError) as refused:
            self.call(service, routes.CLAIM, signed)
        return refused.value.code


def test_repeated_or_overtaken_claim_is_paid_once(local, alice):
    deal = Settlement(local, alice.account)
    assert verify(deal.voucher, Voucher, local.key("bank").public).amount_micros == 10 * MICROS
    assert deal.call("broker", routes.VOUCHER, deal.request) == deal.voucher
    assert verify(deal.settle(3), Receipt, local.key("bank").public).reference == deal.request.id
    for credits in (3, 2):
        assert deal.refusal(deal.host_key.sign(deal.claim(credits))) == "already_paid"
    assert (alice.balance().balance, alice.balance().held) == (97, 7)
    deal.settle(4, final=True)
    assert deal.refusal(deal.host_key.sign(deal.claim(5, final=True))) == "voucher_closed"
    assert deal.call("broker", routes.VOUCHER, deal.request) == deal.voucher
    assert (alice.balance().balance, alice.balance().held) == (96, 0)
    assert [(line.job, line.credits) for line in alice.statement().lines if line.kind == "job"] == [(1, -4)]


def test_forged_altered_or_excessive_claim_is_refused(local, alice, bob):
    deal = Settlement(local, alice.account)
    sign = deal.host_key.sign
    assert deal.refusal(Key.generate().sign(deal.claim(1))) == "bad_signature"
    assert deal.refusal(replace(sign(deal.claim(1)), payload=encode(deal.claim(9)))) == "bad_signature"
    assert deal.refusal(replace(sign(deal.claim(1)), signature=b"")) == "bad_signature"
    assert deal.refusal(sign(peek(deal.voucher, Voucher))) == "malformed"
    assert deal.refusal(sign(deal.claim(-1))) == "malformed"
    assert deal.refusal(sign(deal.claim(11))) == "over_voucher"
    assert deal.refusal(sign(replace(deal.claim(1), voucher="0" * 32))) == "voucher_closed"
    assert deal.refusal(local.key("broker").sign(deal.claim(1)), "broker") == "forbidden"
    with pytest.raises(tycoon.Forbidden):
        deal.call("agent", routes.VOUCHER, replace(deal.request, id="1" * 32))
    with pytest.raises(tycoon.InsufficientFunds):
        alice.transfer(bob.account, 91)
    assert (alice.balance().balance, alice.balance().held) == (100, 10)


@pytest.fixture
def outside_redis():
    """A safe server that the cluster does not own: its URL and a client."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--port 0 --unixsocket {folder}/socket --appendonly yes --appendfsync always".split()
        server = subprocess.Popen([redis_server.obtain(), *options], cwd=folder, stdout=subprocess.DEVNULL)

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        try:
            with redis.Redis.from_url(url := f"unix://{folder}/socket") as client:
                eventually(answers)
                yield url, client
        finally:
            server.kill()
            server.wait()


def test_up_uses_a_safe_redis_and_leaves_it_running(outside_redis):
    url, server = outside_redis
    with running_cluster("--redis", url) as cluster:
        assert cluster.client().submit(["true"]).wait().exit_code == 0
        assert cluster.service("redis")["pid"] is None
    assert server.keys("tycoon:*:bank:journal")


@pytest.mark.parametrize(
    "setting", [("appendonly", "no"), ("appendfsync", "everysec"), ("maxmemory-policy", "allkeys-lru")]
)
def test_up_refuses_a_redis_that_could_lose_writes(outside_redis, tmp_path, setting):
    url, server = outside_redis
    server.config_set(*setting)
    cluster = Cluster(tmp_path)
    refused = cluster.cli("up", "--port", "0", "--redis", url, check=False)
    left = cluster.processes()
    cluster.cli("down")
    assert refused.returncode
    assert " is ".join(setting).encode() in refused.stderr
    assert (left, server.keys()) == ([], [])
