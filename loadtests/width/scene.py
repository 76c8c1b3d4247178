"""A cluster in use: the hosts and jobs that it has now, and new things for calls to use up."""

import asyncio
import contextlib
import getpass
import secrets
import tempfile
from pathlib import Path

import impostor
from harness import eventually
from stand_ins import in_parallel, stand_ins
from tycoon import AsyncClient
from tycoon.home import Home
from tycoon_cli.cluster import settings
from tycoon_core import tickets, tokens
from tycoon_core.messages.settlement import Claim

ACCOUNT, OTHER, TEAM = "ada", "bob", "lab"
FEW_HOSTS = 8
KEYS = "keys.zip"
"""In the head's home: some backup, for a standby to take the keys from."""
_JOBS_A_HOST = 2
PLAIN = {"inherit_env": False, "cwd": "/"}


def found(cluster):
    """The account that makes every call, and so owns all the history."""
    admin, user = cluster.client(), getpass.getuser()
    admin.add_account(ACCOUNT, unix_user=user, income=1e7, admin=True)
    admin.add_account(OTHER, unix_user=user)
    admin.add_team(TEAM, members=[ACCOUNT])
    cluster.cli("backup", cluster.home / KEYS)


def in_bulk(cluster, call, items):
    async def run():
        async with AsyncClient(home=cluster.home, account=ACCOUNT) as market:
            await in_parallel(lambda item: call(market, item), items)

    asyncio.run(run())


@contextlib.contextmanager
def hosts(cluster, count):
    with stand_ins(cluster, count, with_cards=count // 4):
        yield
    in_bulk(cluster, lambda market, at: market.revoke_host(f"node{at}"), range(count))


class Scene:
    """Its attributes fill the fields of a command line or a path. Each `new_` one is made afresh."""

    account, other, team = ACCOUNT, OTHER, TEAM

    def __init__(self, cluster, folder, host_count, has_history):
        self.host_count, self.has_history = host_count, has_history
        self.cluster, self.folder, self.market = cluster, Path(folder), cluster.client(ACCOUNT)
        local = settings.require(Home(cluster.home))
        self.head, self.broker = local.host, impostor.the_broker(cluster)
        self.agent = impostor.Impostor(cluster, tokens.host_principal(self.head), local.key("agent"))
        self.on_head = {"require": f"host={self.head}", "cpus": 0.1, "bid": 1, "inherit_env": False}
        busy = {"require": "kind", "cpus": 24, "bid": 15, **PLAIN}
        in_bulk(cluster, lambda market, _: market.submit(["work"], **busy), range(host_count * _JOBS_A_HOST))
        (sent := self.folder / "sent").mkdir()
        (sent / "file").write_text("text")
        words = ["sh", "-c", "seq 1000; exec sleep 3600"]
        job = self.market.submit(words, stdin="pipe", upload=True, cwd=sent, **self.on_head)
        eventually(job.logs)
        self.job, self.ended = job.id, self.market.submit(["seq", "1000"], **self.on_head).wait().id
        self.array = self.market.submit(["echo"], array=range(20), **self.on_head).wait().id
        self.waiting = self.market.submit(["work"], **busy | {"bid": 0}).id
        self.job_count = host_count * _JOBS_A_HOST + 2
        self.teams_file = self.folder / "teams.toml"
        self.teams_file.write_text(self.market.export_teams())
        self.batch_file = self.folder / "batch.csv"
        self.batch_file.write_text(f"{OTHER},0.01\n" * 100)
        self.export = self.folder / "export.json"
        self.export.write_bytes(cluster.cli("account", "export", OTHER).stdout)

    def __getitem__(self, name):
        return getattr(self, name)

    @property
    def new_name(self):
        return f"n{secrets.token_hex(4)}"

    @property
    def new_job(self):
        return self.market.submit(["sleep", "3600"], **self.on_head).wait(until="started").id

    @property
    def new_failed_array(self):
        return self.market.submit(["false"], array=range(2), require="kind", bid=100, **PLAIN).wait().id

    @property
    def new_account(self):
        return self.market.add_account(self.new_name, unix_user=getpass.getuser()).name

    @property
    def new_team(self):
        self.market.add_team(name := self.new_name)
        return name

    @property
    def new_invitation(self):
        return self.market.invite(self.new_name).id

    @property
    def new_login(self):
        return self.market.invite(self.new_name).token

    @property
    def new_secret(self):
        return tickets.from_text(self.new_login).secret.hex()

    @property
    def new_join(self):
        return self.market.invite_host().token

    @property
    def new_host(self):
        return impostor.new_host(self.cluster, self.new_name).name

    @property
    def new_voucher_request(self):
        return {
            "id": secrets.token_hex(16),
            "account": OTHER,
            "host": self.agent.principal,
            "amount_micros": 5,
        }

    @property
    def new_claim(self):
        request = self.new_voucher_request
        assert self.broker.call("bank", "POST /v1/vouchers", request).status == 200
        return self.agent.key.sign(Claim(request["id"], {self.job: 1}, True))


@contextlib.contextmanager
def in_use(cluster, host_count, has_history):
    """Every stand-in is full, so a job that bids nothing waits."""
    with hosts(cluster, host_count), tempfile.TemporaryDirectory(prefix="tycoon-width-") as folder:
        yield Scene(cluster, folder, host_count, has_history)
