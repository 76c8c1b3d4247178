"""A whole cluster in one process: the services' own `serve` functions, with their edges replaced."""

import contextlib
import functools
import hashlib
import logging
import random
import traceback
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import msgspec

from faults import database, machines, network
from faults.auditor import Evidence, Finding
from faults.loop import Loop, Machine, Process
from tycoon.session import Session
from tycoon_bank.service import BankConfig
from tycoon_cli.cluster import head
from tycoon_core import tokens
from tycoon_core.ages import RunningTime
from tycoon_core.bounds import Bounds
from tycoon_core.messages import link
from tycoon_core.messages.accounts import Member
from tycoon_core.service.redis_urls import Server
from tycoon_core.service.tasks import Supervisor
from tycoon_core.signing import Key
from tycoon_hostagent import memory, parts
from tycoon_hostagent import service as agent
from tycoon_hostagent.state import StateFile

CLUSTER = "simulated"
GIB = 1 << 30
_MOST_FAILURES = 10
"""A service that cannot even start would otherwise be restarted until the seed is over."""
_BOUNDS = Bounds(keep_records_s=0, keep_journal_s=0, max_processes=0)


def _raise(error):
    raise error


def _urls(suffix=""):
    return {service: network.url_of(service + suffix) for service in (tokens.BANK, tokens.BROKER)}


@functools.cache
def key_of(name):
    return Key(hashlib.sha256(name.encode()).digest())


class _NoMemoryUse:
    left_bytes = lacking_bytes = 0

    def __init__(self, *_):
        pass

    check = admit = release = __init__

    def look(self, slot):
        return memory.MemoryUse(0, 0, None)


class _NoProgress:
    folder = ""

    def __init__(self, *_, **__):
        pass

    update = remove = remove_all = keep_only = __init__

    def create(self, slot):
        return "/dev/null"


class _Folder:
    """Every path that an agent makes or reads as it starts."""

    def __init__(self, host):
        self._host = host

    def __truediv__(self, name):
        return self

    def __str__(self):
        return "/nonexistent"

    def touch(self, **_):
        pass

    def stat(self):
        return SimpleNamespace(st_ino=1)

    def read_text(self):
        return f"boot-{self._host.boots}"


class World:
    def __init__(self, seed, *, cores, host_timeout_s, has_standby=False, show=None):
        """`show` is called with each event."""
        self.random, self.head = random.Random(seed), Machine("head")
        self.plot = random.Random(f"plot {seed}")
        """For what users do and what strikes, which a change to Tycoon's messages then leaves alone."""
        self.loop = Loop(Process("users", Machine("desk")))
        self.evidence, self.faults, self.failures = Evidence(), Counter(), []
        self.network, self.database = network.Network(self), database.Database(self)
        self.hosts = {f"node{at}": machines.Host(self, f"node{at}", n) for at, n in enumerate(cores, 1)}
        self.heads = ["bank", "broker", *["bank2", "broker2"] * has_standby]
        self.processes = dict.fromkeys((*self.heads, *self.hosts))
        self.downtime_s, self._leaders = lambda: 0.1, {}
        self.host_timeout_s, self._show = host_timeout_s, show

    def subplot(self):
        return random.Random(self.plot.random())

    def note(self, event):
        if self._show:
            self._show(f"{self.loop.now:8.4f} {event}")

    def note_call(self, request, response):
        if self._show and response:
            refusal = "" if response.status == 200 else msgspec.json.decode(response.body)["code"]
            self.note(f"{request.method} {request.url}{request.path}: {response.status} {refusal}")

    def note_frame(self, socket, data):
        for message in msgspec.msgpack.decode(data) if self._show else ():
            lost = " (lost)" * socket.silent
            self.note(f"{socket.process.name} > {socket.peer.process.name}{lost}: {message}")

    def count(self, fault, detail=""):
        self.faults[fault] += 1
        self.note(f"FAULT {fault} {detail}")

    def fail(self, error):
        where = traceback.extract_tb(error.__traceback__)[-1].name
        self.failures.append(Finding("service_failed", f"{self.loop.current.name}, in {where}: {error!r}"))
        self.note("".join(traceback.format_exception(error)))
        if len(self.failures) == _MOST_FAILURES:
            self.loop.later(0, None, _raise, error)

    def session(self, name):
        hosts = {tokens.host_principal(host): network.url_of(host) for host in self.hosts}
        return Session(CLUSTER, name, key_of(name), _urls() | hosts)

    def leader(self, service):
        """The process that last began to serve, if it lives."""
        process = self._leaders.get(service)
        return process if process and process.alive else None

    def revive(self, name):
        """As systemd would, start it unless it runs."""
        host, process = self.hosts.get(name), self.processes[name]
        if (process and process.alive) or (host and host.is_off):
            return
        process = self.processes[name] = Process(name, host or self.head)
        process.on_death.append(lambda: self.note(f"{name} has ended"))
        process.on_death.append(lambda: self.loop.later(self.downtime_s(), None, self.revive, name))
        self.loop.spawn(process, self._serve(process))

    async def _serve(self, process):
        tasks, name = Supervisor(), process.name
        try:
            await tasks.watch(self._agent(name, tasks) if name in self.hosts else self._head(name))
        except Exception as error:
            if process.alive:
                self.fail(error)
        process.kill()

    def _head(self, name):
        service, urls = name.rstrip("2"), _urls("2" * name.endswith("2"))
        settings = SimpleNamespace(
            cluster=CLUSTER,
            admin="root",
            admin_key=key_of("root").public,
            key=lambda name: key_of(
                {"broker": tokens.BROKER_PRINCIPAL, "agent": "host:node1"}.get(name, name)
            ),
            audience=lambda name: "host:node1",
            urls=urls.copy,
            public_urls=urls.copy,
            public_url=urls.get,
            listen=None,
            ca=None,
            is_new=True,
            standby=name != service,
            redis_url="simulated",
            bounds=_BOUNDS,
            host_timeout_s=self.host_timeout_s,
        )
        return head.run(
            None, settings, service, lambda: contextlib.nullcontext(network.Listener(self.network))
        )

    def _bank_config(self, cluster, key, founders, *more):
        """As if the other hosts had joined."""
        names = map(tokens.host_principal, list(self.hosts)[1:])
        return BankConfig(
            cluster, key, founders + [Member(n, "host", key_of(n).public) for n in names], *more
        )

    def _api(self, service, *more, **named):
        self.note(f"{self.loop.current.name} serves")
        if self.leader(service) not in (None, self.loop.current):
            self.count("takeover from a living leader")
        self._leaders[service] = self.loop.current
        return network.Api(service, *more, **named)

    def _agent(self, name, tasks):
        config = parts.AgentConfig(
            cluster=CLUSTER,
            name=name,
            key=key_of(tokens.host_principal(name)),
            bank_key=key_of("bank").public,
            folder=_Folder(self.hosts[name]),
            url=network.url_of(name),
            broker_url=network.url_of(tokens.BROKER),
            bank_url=network.url_of(tokens.BANK),
            cores=None,
            driver="auto",
            labels={},
            bounds=_BOUNDS,
        )
        return agent.serve(config, network.Listener(self.network), tasks)

    def _state_file(self, path):
        host = self.loop.current.machine
        host.state = StateFile(path)
        host.state.sync = host.disk.sync
        self.loop.current.on_death.append(lambda: setattr(host, "state", None))
        return host.state

    def _edges(self):
        """Each name by which the services reach the outside, and what takes its place."""
        loop, net = self.loop, self.network

        def here():
            return loop.current.machine

        return {
            "time.time": loop.wall,
            "time.monotonic": loop.monotonic,
            "os.urandom": self.random.randbytes,
            "secrets.token_bytes": self.random.randbytes,
            "os.sched_getaffinity": lambda _: range(here().cores),
            "sqlite3.connect": lambda *_, **__: here().disk,
            "aiohttp.web.WebSocketResponse": lambda **_: network.Socket(net, loop.current),
            "tycoon.async_transport.AsyncTransport._exchange": net.exchange,
            "tycoon.async_transport.AsyncTransport.http": net,
            "tycoon_core.service.redis_urls.connect": lambda url: Server(database.Client(self.database)),
            "tycoon_core.service.standby.refuse_all": lambda seat, to, *_: to.serve(network.Standby(seat)),
            "tycoon_core.ages.RunningTime.__init__": functools.partialmethod(
                RunningTime.__init__, monotonic=loop.monotonic
            ),
            "tycoon_bank.service.BankConfig": self._bank_config,
            "tycoon_hostagent.parts.StateFile": self._state_file,
            "tycoon_bank.service.Api": self._api,
            "tycoon_broker.service.Api": self._api,
            "tycoon_hostagent.host_routes.Api": self._api,
            "tycoon_hostagent.parts.Path": lambda _: _Folder(here()),
            "tycoon_hostagent.parts.make_private_folder": lambda folder: folder,
            "tycoon_hostagent.parts.open_driver": lambda *_, **__: (machines.SimulatedDriver(here()), {}),
            "tycoon_hostagent.parts.KeeperLink": lambda *_: machines.KeeperLink(here()),
            "tycoon_hostagent.parts.ProgressFiles": _NoProgress,
            "tycoon_hostagent.memory.MemoryGuard": _NoMemoryUse,
            "tycoon_hostagent.memory.sellable_bytes": lambda: 4 * GIB,
            "tycoon_hostagent.capabilities.detect": lambda *_: {},
            "tycoon_hostagent.disk.has_room": lambda *_: not here().disk.is_full,
            "tycoon_hostagent.procfs.process": lambda pid: None,
            "tycoon_hostagent.gpu.discover": list,
            "tycoon_hostagent.nvml.list_cards": list,
            "tycoon_hostagent.gpu.Gpus.other_devices": lambda *_: [],
            "tycoon_hostagent.ranks.interface_of": lambda url: None,
            "tycoon_hostagent.ranks.answer": lambda probe, *_: link.Ready(probe.key, 20000),
        }

    def run(self, story):
        """Start the cluster, and run the coroutine `story` beside it to its end."""
        for name in self.processes:
            self.revive(name)
        with contextlib.ExitStack() as stack:
            for target, stand_in in self._edges().items():
                stack.enter_context(mock.patch(target, stand_in))
            stack.callback(logging.disable, logging.NOTSET)
            logging.disable()
            return self.loop.run(story)

    def charged(self, job):
        """In credits, by the journal."""
        entries = map(msgspec.msgpack.decode, self.stored("bank", "journal"))
        return sum(entry.get("charged_micros", {}).get(job.id, 0) for entry in entries) / 1e6

    def stored(self, service, name):
        return self.database.data.keys.get(f"tycoon:{CLUSTER}:{service}:{name}".encode())
