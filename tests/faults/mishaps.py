"""The faults that befall processes and machines. Each undoes itself, at the latest when `calm` is called."""

import asyncio

from faults.loop import EPOCH

TWO_YEARS_S = 2 * 365 * 86400
_WRITEBACK_S = 30
"""Linux writes a page out within about this long."""


class Mishaps:
    def __init__(self, world):
        self._world, self._loop, self._random = world, world.loop, world.subplot()
        self._repairs = {}
        self.orphans_vouchers = False
        """A host has forgotten vouchers, which then return to their accounts only when they expire."""

    def kinds(self):
        return [
            *(self.crash_bank, self.crash_broker, self.crash_agent, self.crash_keeper, self.stall_leader),
            *(self.stall, self.stop_redis, self.cut_off_leader, self.cut_off, self.reboot, self.fill_disk),
            *(self.move_head_clock, self.move_host_clock),
        ]

    def calm(self):
        self._world.network.trouble = 0
        self._world.downtime_s = lambda: 0.1
        for repair in list(self._repairs):
            self._repair(repair)

    def _for_a_while(self, seconds, repair):
        self._repairs[repair] = None
        self._loop.later(seconds or self._random.random() ** 2 * 12, None, self._repair, repair)

    def _repair(self, repair):
        if self._repairs.pop(repair, True) is None:
            repair()

    def _host(self, name=None):
        return self._world.hosts[name or self._random.choice(list(self._world.hosts))]

    def _doom(self, process, fault):
        """At once, or just before one of the next few things that it sends or stores."""
        if process.effects_left is not None:
            return
        process.on_death.append(lambda: process.effects_left is None or self._world.count(fault))
        process.effects_left = self._random.randrange(12)
        self._for_a_while(60, lambda: setattr(process, "effects_left", None))
        if self._random.random() < 0.2:
            process.kill()

    def _crash(self, process, fault):
        if process and process.alive:
            self._doom(process, fault)

    def crash_bank(self):
        self._crash(self._world.leader("bank"), "bank crashed")

    def crash_broker(self):
        self._crash(self._world.leader("broker"), "broker crashed")

    def crash_agent(self):
        self._crash(self._world.processes[self._host().name], "agent crashed")

    def crash_keeper(self):
        keeper = self._host().keeper
        self._crash(keeper and keeper.process, "keeper crashed")

    def _pause(self, process, fault):
        if process and process.alive and process.held is None:
            self._world.count(fault, process.name)
            process.held = []
            self._for_a_while(None, lambda: self._loop.resume(process))

    def stall(self):
        self._pause(self._world.processes[self._host().name], "agent stalled")

    def _leader(self):
        return self._world.leader(self._random.choice(("bank", "broker")))

    def stall_leader(self):
        """If a standby takes over meanwhile, the old leader then runs on as if it still led."""
        self._pause(self._leader(), "leader stalled")

    def stop_redis(self, seconds=None, process=None):
        database = self._world.database
        self._world.count("leader cut off from Redis" if process else "Redis down")
        database.go_down(process)
        self._for_a_while(seconds, lambda: database.outages.remove(process))

    def cut_off_leader(self):
        self.stop_redis(process=self._leader())

    def cut_off(self, name=None, seconds=None, services=None, *, notice_s=None):
        network, host, random = self._world.network, self._host(name), self._random
        services = services or random.choice((["bank", "broker"], ["bank", "broker"], ["bank"], ["broker"]))
        self._world.count("host cut off", f"{host.name} from {services}")
        network.cuts += (cuts := [(host.name, service) for service in services])
        for socket in network.links_of(self._world.processes[host.name]) if "broker" in services else ():
            network.silence(socket, notice_s=notice_s)
        self._for_a_while(seconds or random.uniform(1, 20), lambda: list(map(network.cuts.remove, cuts)))

    def reboot(self, name=None, seconds=None, *, unsynced_s=None):
        if (host := self._host(name)).is_off:
            return
        host.is_off = True
        for socket in self._world.network.links_of(agent := self._world.processes[host.name]):
            self._world.network.silence(socket)
        agent.kill()
        lost = host.lose_power(unsynced_s or self._random.random() ** 2 * _WRITEBACK_S)
        self._world.count("host rebooted", f"{host.name}, losing {lost} commits")
        self.orphans_vouchers |= bool(lost)

        def boot():
            host.is_off = False
            self._world.revive(host.name)

        self._for_a_while(seconds, boot)

    def fill_disk(self, name=None, seconds=None):
        host = self._host(name)
        self._world.count("host's disk full", host.name)
        host.disk.is_full = True
        self._for_a_while(seconds, lambda: setattr(host.disk, "is_full", False))

    def set_head_clock(self, ahead_s, *, users_follow=True):
        self._world.head.wall_s = EPOCH + ahead_s
        if users_follow:
            self._loop.outside.machine.wall_s = EPOCH + ahead_s

    def move_head_clock(self):
        ahead_s = self._random.choice((TWO_YEARS_S, -TWO_YEARS_S, -90))
        self._world.count("head's clock jumped", f"{ahead_s} s")
        self.set_head_clock(ahead_s)
        if self._random.random() < 0.5:
            self._for_a_while(None, lambda: self.set_head_clock(0))

    def move_host_clock(self):
        host, ahead_s = self._host(), self._random.choice((TWO_YEARS_S, -TWO_YEARS_S, -120, -1800))
        self._world.count("host's clock jumped", f"{host.name}, {ahead_s} s")
        host.wall_s = EPOCH + ahead_s

    async def strike(self, kinds, times_s):
        began = self._loop.now
        for at_s in sorted(times_s):
            await asyncio.sleep(max(0, began + at_s - self._loop.now))
            self._random.choice(kinds)()
