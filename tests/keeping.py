"""The bank's books and the broker's records on a real Redis, in this process, where their age can be set."""

import asyncio
import contextlib
import secrets
import subprocess
import tempfile

import redis

from harness import eventually
from tycoon_bank import journal
from tycoon_bank.pruning import Pruner
from tycoon_cli.cluster import redis_server
from tycoon_core.ages import RunningTime
from tycoon_core.service.redis_urls import parse_version
from tycoon_core.service.store import Store
from tycoon_core.service.vault import Vault
from tycoon_core.signing import Key


def redis_version():
    said = subprocess.check_output([redis_server.obtain(), "--version"], text=True)
    return parse_version(said.split("v=")[1].split()[0])


class Server:
    def __init__(self, folder):
        self.folder, self.url = folder, f"unix://{folder}/socket"
        self.client = redis.Redis.from_url(self.url)

    def answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


@contextlib.contextmanager
def running_redis():
    with tempfile.TemporaryDirectory(prefix="tycoon-test-") as folder:
        options = f"--port 0 --unixsocket {folder}/socket --appendonly yes --appendfsync always".split()
        # Without compression, a test can look for a secret in the files.
        options += ["--save", "", "--rdbcompression", "no"]
        process = subprocess.Popen([redis_server.obtain(), *options], cwd=folder, stdout=subprocess.DEVNULL)
        try:
            with (server := Server(folder)).client:
                eventually(server.answers)
                yield server
                eventually(lambda: not server.client.info("persistence")["aof_rewrite_in_progress"])
        finally:
            process.kill()
            process.wait()


class Service:
    """Subclasses load `sweeper` and `drop`. Leaving the `async with` is a crash: queued writes are lost."""

    name = "broker"

    def __init__(self, url, keep_s):
        self.url, self.keep_s, self.cluster = url, keep_s, secrets.token_hex(4)

    async def __aenter__(self):
        self.vault = Vault(self.url, self.cluster, self.name)
        self.store = Store(self.vault)
        await self.store.open(2, may_be_new=True)
        while not await self.vault.take_over(await self.store.read("GET", "fence") or b""):
            pass  # The last batch from before the crash has just arrived.
        self._flushing = asyncio.create_task(self.store.run())
        await self.load()
        return self

    async def __aexit__(self, *_):
        while not self._flushing.done():
            self._flushing.cancel()
            await asyncio.wait([self._flushing], timeout=0.1)
        await self.vault.close()

    async def sweep(self, after_s=0):
        self.sweeper.clock = RunningTime(self.sweeper.clock.now_s() + after_s)
        await self.sweeper.sweep(self.drop)

    async def keys(self):
        prefix = self.store.key("")
        return {key.decode().removeprefix(prefix) for key in await self.vault.client.keys(prefix + "*")}


class Books(Service):
    name, key = "bank", Key.generate()

    async def load(self):
        self.journal = journal.Journal(self.store, self.key, await self.snapshot())
        self.ledger = self.journal.ledger
        self.pruner = Pruner(self.store, self.key, self.journal, self.keep_s)
        await self.pruner.load()
        self.sweeper, self.drop = self.pruner.sweeper, self.pruner.drop

    async def snapshot(self):
        return await journal.read_snapshot(self.store, self.key.public)
