"""A simulated host below its agent: the disk, the processes of jobs, the driver and the keeper.

A job's command is its name, and then for each run in turn how long it takes and its exit code.
"""

import asyncio
import itertools
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from signal import SIGKILL, SIGTERM

import msgspec

from faults.auditor import Run
from faults.loop import Machine, Process
from tycoon_core.messages.batches import BATCH_S, Done
from tycoon_hostagent.drivers.base import Driver
from tycoon_hostagent.keeper import protocol


class Disk:
    """Stands in for SQLite's connection. A commit that was not synced can be lost to a power cut."""

    def __init__(self, loop):
        self._loop, self.rows, self.is_full = loop, {}, False
        self._changes, self._undo = [], []

    def executescript(self, script):
        """There are no tables to make."""

    def execute(self, statement, values=()):
        match statement.split():
            case ["SELECT", *_]:
                return [(self.rows[key],) for key in sorted(key for key in self.rows if key[0] == values[0])]
            case ["REPLACE", *_]:
                self._changes.append((values[:2], values[2]))
            case ["DELETE", *_]:
                self._changes.append((values, None))
        return self

    def fetchone(self):
        return (0,)

    def __enter__(self):
        self._changes = []

    def __exit__(self, *_):
        if not (self._changes and self._loop.current.may_act()):
            return
        if self.is_full:
            raise sqlite3.OperationalError("database or disk is full")
        self._undo.append((self._loop.now, [(key, self.rows.get(key)) for key, _ in self._changes]))
        self._put(self._changes)

    async def sync(self):
        reached = self._loop.now
        await asyncio.sleep(0.002)
        if self._loop.current.may_act():
            self._undo = [commit for commit in self._undo if commit[0] > reached]
        return True

    def _put(self, changes):
        for key, value in changes:
            if value is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = value

    def lose_power(self, unsynced_s):
        """Returns how many commits were lost."""
        since, lost = self._loop.now - unsynced_s, 0
        while self._undo and self._undo[-1][0] > since:
            self._put(self._undo.pop()[1])
            lost += 1
        self._undo.clear()
        return lost

    def close(self):
        pass


@dataclass
class Child:
    """A job's process. It takes a fixed time, in which it uses all the cores that it is given."""

    pid: int
    run: Run
    keeper: "Keeper"
    fate: protocol.Fate
    demand: float
    cores: float = 0.0
    cpu_s: float = 0.0
    metered_at: float = 0.0
    go_on: Callable | None = None
    """Starts the next task of its batch."""

    def meter(self, now):
        if self.run.ended_s is None:
            self.cpu_s, self.metered_at = self.cpu_s + self.cores * (now - self.metered_at), now
        return round(self.cpu_s * 1e9)


class Host(Machine):
    def __init__(self, world, name, cores):
        super().__init__(name)
        self.world, self.loop, self.cores = world, world.loop, cores
        self.disk, self.boots, self.is_off = Disk(world.loop), 0, False
        self.slots, self.keeper, self.handover = {}, None, (None, [])
        self.keeper_edition = protocol.EDITION
        self.state = None
        """The agent's StateFile."""
        self._pids = itertools.count(100)

    def start(self, keeper, launch, fate):
        program = msgspec.msgpack.decode(launch.program, type=protocol.Program)
        envs = [program.env | own for own in (program.own_env, *(step.env for step in program.followers))]
        self._start_task(keeper, launch.place.slot, program.argv, envs, fate, [], self.loop.now + BATCH_S)

    def _start_task(self, keeper, slot, argv, envs, fate, done, deadline):
        (env, *later), now = envs, self.loop.now
        name, *outcomes = (word.decode() for word in argv)
        task, attempt = env.get(b"TYCOON_TASK_ID"), int(env[b"TYCOON_ATTEMPT"])
        seconds, code = outcomes[(int(task or 0) + attempt - 1) % len(outcomes)].split(":")
        run = Run(name, task and int(task), attempt, now)
        child = Child(next(self._pids), run, keeper, fate, int(env[b"TYCOON_CPUS"]), metered_at=now)
        if before := self.slots.get(slot):
            child.cores, child.cpu_s = before.cores, before.cpu_s
        self.slots[slot], earlier_cpu_s = child, child.cpu_s
        self.world.evidence.runs.append(run)
        self.world.note(f"{self.name} starts {name}, task {run.task}, attempt {attempt}")
        self.loop.later(float(seconds), None, self.end, child, int(code))

        def go_on():
            wall_s = self.wall_s + self.loop.now
            done.append(Done(child.pid, wall_s - float(seconds), wall_s, child.cpu_s - earlier_cpu_s))
            self._start_task(keeper, slot, argv, later, fate, done, deadline)

        if later and code == "0" and now + float(seconds) < deadline:
            child.go_on = go_on
        else:
            fate.pid, fate.started, fate.done = child.pid, True, done
            keeper.tell(fate)

    def end(self, child, code):
        if child and child.run.ended_s is None:
            cpu_ns, now = child.meter(self.loop.now), self.loop.now
            child.run.ended_s, child.run.exit_code = now, code if code >= 0 else None
            self.world.note(f"{self.name}: {child.run.name}, task {child.run.task}, exits with {code}")
            if not child.go_on:
                child.keeper.on_exit(child.fate, protocol.Exit(code, cpu_ns, self.monotonic_s + now))
            elif code == 0:  # Its spare outlives a keeper.
                child.go_on()

    def lose_power(self, unsynced_s):
        """Call once the agent is dead. Returns how many commits were lost."""
        if self.keeper:
            self.keeper.process.kill()
        for child in self.slots.values():
            self.end(child, -SIGKILL)
        self.slots, self.boots, self.monotonic_s = {}, self.boots + 1, -self.loop.now
        return self.disk.lose_power(unsynced_s)


class SimulatedDriver(Driver):
    name = "simulated"

    def __init__(self, host):
        super().__init__()
        self._host, self._loop, self._agent = host, host.loop, host.loop.current
        self.pids_root = "/simulated"

    def create(self, slot):
        if self._agent.alive:
            self._host.slots.setdefault(slot, None)
        return []

    def adopt(self, slot, marks, pid, keeper_pid):
        """Like a cgroup, a slot knows its processes."""

    def slots(self):
        return list(self._host.slots)

    def apply(self, shares):
        for slot, share in shares.items() if self._agent.alive else ():
            if child := self._host.slots.get(slot):
                child.meter(self._loop.now)
                child.cores = min(share.cores, child.demand)

    def cpu_ns(self, slot):
        return child.meter(self._loop.now) if (child := self._host.slots.get(slot)) else 0

    def pids(self, slot):
        child = self._host.slots.get(slot)
        return [child.pid] if child and child.run.ended_s is None else []

    threads = pids

    def demand(self, slot, used_ns, elapsed_s):
        return self._host.slots[slot].demand if self.pids(slot) else 0

    def signal(self, slot, signal):
        """Some processes take their time over SIGTERM."""
        if signal in (SIGTERM, SIGKILL) and self.pids(slot) and self._agent.may_act():
            delay_s = 0.001 if signal == SIGKILL else self._host.world.random.choice((0.001, 0.001, 0.3))
            self._loop.later(delay_s, None, self._host.end, self._host.slots[slot], -signal)

    def _remove(self, slot):
        if self.pids(slot) or not self._agent.alive:
            return False
        self._host.slots.pop(slot, None)
        return True


class Keeper:
    """As the real one, it has exits on disk while no agent is there, and ends once it also has no job."""

    def __init__(self, host):
        self._host, self._loop, self._link = host, host.loop, None
        lineage, fates = host.handover
        self.lineage, self.fates = lineage or host.world.random.randbytes(8).hex(), {f.job: f for f in fates}
        host.handover = None, fates
        self.process = Process("keeper", host)
        self.process.on_death.append(lambda: self._link and self._link.hear(None))

    def accept(self, link):
        self._link = link
        fates, edition = list(self.fates.values()), self._host.keeper_edition
        self.tell(protocol.Inventory(protocol.VERSION, self.lineage, 1, fates, True, edition))

    def lose(self, link):
        if self._link is link:
            self._link = None
            self.tell(None)

    def read(self, link, message):
        if link is not self._link:  # It closed that socket unread when the next agent came.
            return
        if isinstance(message, protocol.Launch) and message.job not in self.fates:
            fate = self.fates[message.job] = protocol.Fate(message.job, 0)
            if self.process.may_act():
                self._host.start(self, message, fate)
        elif isinstance(message, protocol.Release):
            self.fates.pop(message.job, None)

    def on_exit(self, fate, exit):
        if self.process.alive:
            fate.exit, fate.drained = exit, True
            self.tell(fate)

    def tell(self, message):
        if not self.process.may_act():
            return
        if self._link:
            self._link.hear(protocol.frame(message))
        elif not self._host.disk.is_full:
            ended = [fate for fate in self.fates.values() if fate.exit]
            idle = len(ended) == len(self.fates)
            self._host.handover = self.lineage if idle else None, ended
            if idle:
                self.process.kill()


class KeeperLink:
    def __init__(self, host):
        self._host, self._loop, self._agent = host, host.loop, host.loop.current
        self._keeper, self._heard = None, asyncio.Queue()
        self._agent.on_death.append(lambda: self._keeper and self._post(self._keeper.lose, self))
        self.connected = False

    def _post(self, act, *args):
        self._loop.later(0.0005, self._keeper.process, act, *args)

    def send(self, message):
        if self.connected and not isinstance(message, protocol.Prepare) and self._agent.may_act():
            self._post(self._keeper.read, self, message)

    def hear(self, data):
        self._loop.later(0.0005, self._agent, self._heard.put_nowait, data)

    async def messages(self):
        host, unframer = self._host, protocol.Unframer(protocol.FromKeeper)
        while True:
            if not (host.keeper and host.keeper.process.alive):
                host.keeper = Keeper(host)
            self._keeper, self.connected = host.keeper, False
            self._keeper.accept(self)
            while data := await self._heard.get():
                self.connected = True
                for message in unframer.feed(data):
                    yield message

    async def close(self, *, expect_exit):
        """The keeper notices when the agent's process ends."""
