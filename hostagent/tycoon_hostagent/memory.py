"""Keeps each job within the memory that it declared, and all jobs within what the host sells.

A job within its declaration is never the one to die while an undeclared job could. Where there is a memory
controller the kernel holds the limits, also while no agent runs; the guard does whatever the kernel does not.

Killing a job does not free its files in memory, such as those in /dev/shm. So shared memory that no
declaration covers raises the kernel's limit for all jobs, as far as the machine has the memory.
"""

import contextlib
import logging
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from signal import SIGKILL
from typing import Literal, NamedTuple

from tycoon_hostagent import procfs
from tycoon_hostagent.drivers.base import Driver, MemoryReading, Unsupported
from tycoon_hostagent.drivers.cgroup import own_group, write
from tycoon_hostagent.drivers.counters import read_counters
from tycoon_hostagent.drivers.memory_poll import MemoryPoll
from tycoon_hostagent.keeper.protocol import EXPENDABLE_SCORE

log = logging.getLogger(__name__)
_LEAST_RESERVE_BYTES = 256 << 20
_MACHINE_SHORT_BYTES = _LEAST_RESERVE_BYTES // 2
_WORTH_KILLING_BYTES = 64 << 20
"""When other programs fill the machine, the death of a job smaller than this would not help."""
_LEAST_LIMIT_BYTES = 8 << 20
"""Under a lower limit the kernel could kill the spare before it has started the job."""
_NEARLY = 0.98
"""The kernel picks the largest process and the guard the largest job, so the guard tries to come first."""
_FRESH_S = 0.05
_SLEEPERS_S = 2
_NOTABLE_BYTES = 4 << 20
"""The kernel counts in batches, so a smaller difference between its counters may be nothing."""


class MemoryUse(NamedTuple):
    """Page cache is left out. `killed`: for exceeding its own limit, or because the host ran short."""

    now_bytes: int
    peak_bytes: int
    killed: Literal["limit", "host"] | None


@dataclass
class _Tenant:
    declared_bytes: int | None
    in_group: bool
    exempt: bool
    """Started before the agent used the memory controller, under no promise about memory."""
    poll: MemoryPoll = field(default_factory=MemoryPoll)
    use: MemoryUse = field(default=MemoryUse(0, 0, None))
    most_cache_bytes: int = 0
    shared_bytes: int = 0
    scored: bool = False
    fresh_until: float = 0.0

    def note(self, reading: MemoryReading) -> None:
        self.shared_bytes = reading.shared_bytes
        # The kernel's peak catches spikes between two looks, but includes the cache.
        self.most_cache_bytes = max(self.most_cache_bytes, reading.cache_bytes)
        peak = max(self.use.peak_bytes, reading.held_bytes, reading.most_bytes - self.most_cache_bytes)
        killed, limit = self.use.killed, self.declared_bytes
        if not killed and not self.exempt:
            # A job that declared all that is sold meets the limit of all jobs just before its own.
            reached = limit is not None and (reading.hit_limit or peak >= limit * _NEARLY)
            if limit is not None and (reading.held_bytes > limit or (reading.lost_process and reached)):
                killed, peak = "limit", max(peak, limit)
            elif reading.lost_process:
                killed = "host"
        self.use = MemoryUse(reading.held_bytes, peak, killed)


class MemoryGuard:
    def __init__(self, driver: Driver, sold_bytes: int) -> None:
        self._driver, self._groups = driver, driver.memory
        self._sold_bytes = sold_bytes
        self._tenants: dict[str, _Tenant] = {}
        self._machine_bytes = max(sold_bytes, sellable_bytes())
        self._limit_bytes = 0
        self._refused = False
        self._read_all_at = 0.0
        self.left_bytes = 0
        """What ended jobs have left in memory."""
        # Jobs that are yet to be adopted may be running, so this errs on the high side.
        self._limit_all(may_lower=False)

    @property
    def lacking_bytes(self) -> int:
        """How much of what is sold the machine no longer has, because of what was left."""
        return max(0, self._sold_bytes + self.left_bytes - self._machine_bytes)

    def admit(self, slot: str, declared_bytes: int | None) -> None:
        """Call before a launch, and for each job that a restarted agent adopts."""
        if slot in self._tenants:
            return
        covered = self._groups is not None and self._groups.covers(slot)
        exempt = self._groups is not None and not covered and declared_bytes is None
        self._tenants[slot] = _Tenant(declared_bytes, covered, exempt)
        if self._groups and covered and declared_bytes is not None:
            with contextlib.suppress(OSError):  # The slot is gone, or already over: `check` sees to that.
                self._groups.limit(slot, max(declared_bytes, _LEAST_LIMIT_BYTES))

    def release(self, slot: str) -> None:
        """Call before the job's memory can be sold again."""
        if self._tenants.pop(slot, None):
            self._limit_all(may_lower=False)

    def look(self, slot: str) -> MemoryUse:
        """The first look after a check reuses its reading. A slot that was not admitted shows nothing."""
        if (tenant := self._tenants.get(slot)) is None:
            return MemoryUse(0, 0, None)
        if time.monotonic() > tenant.fresh_until:
            self._measure(slot, tenant)
        tenant.fresh_until = 0.0
        return tenant.use

    def check(self, asleep: Collection[str] = ()) -> None:
        """A job that is asleep and within a group of its own hardly changes, so it is read less often."""
        now = time.monotonic()
        if reads_all := now - self._read_all_at > _SLEEPERS_S or not asleep:
            self._read_all_at = now
        for slot, tenant in self._tenants.items():
            if reads_all or not (tenant.in_group and slot in asleep):
                self._measure(slot, tenant)
            tenant.fresh_until = time.monotonic() + _FRESH_S
        self._limit_all(may_lower=reads_all)
        self._relieve_host()
        for slot, tenant in self._tenants.items():
            if tenant.use.killed:
                self._driver.signal(slot, SIGKILL)
            elif tenant.declared_bytes is None and not tenant.exempt and not tenant.scored:
                tenant.scored = self._make_expendable(slot)

    def _limit_all(self, *, may_lower: bool) -> None:
        """Lowering a limit can kill, so that takes fresh readings of all tenants."""
        if not self._groups:
            return
        tenants, shared_bytes = self._tenants.values(), self._groups.all_shared_bytes()
        left_bytes = shared_bytes - sum(tenant.shared_bytes for tenant in tenants)
        self.left_bytes = left_bytes if left_bytes >= _NOTABLE_BYTES else 0
        declared_bytes = sum(tenant.shared_bytes for tenant in tenants if tenant.declared_bytes is not None)
        limit_bytes = min(self._sold_bytes + max(0, shared_bytes - declared_bytes), self._machine_bytes)
        if limit_bytes > self._limit_bytes or (may_lower and limit_bytes < self._limit_bytes):
            try:
                self._groups.limit_all(limit_bytes)
                self._limit_bytes, self._refused = limit_bytes, False
            except OSError as error:
                if not self._refused:
                    log.warning("The kernel refused a memory limit for all jobs, so it is polled: %s", error)
                self._refused = True

    def _measure(self, slot: str, tenant: _Tenant) -> None:
        if self._groups and tenant.in_group:
            tenant.note(self._groups.read(slot))
        else:
            tenant.note(MemoryReading(tenant.poll.held_bytes(self._driver.pids(slot))))

    def _make_expendable(self, slot: str) -> bool:
        """The keeper does this at the launch, unless it is older than this agent."""
        pids = self._driver.pids(slot)
        for pid in pids:
            with contextlib.suppress(OSError):
                write(f"/proc/{pid}/oom_score_adj", EXPENDABLE_SCORE.decode())
        return bool(pids)

    def _relieve_host(self) -> None:
        living = [tenant for tenant in self._tenants.values() if not tenant.use.killed]
        undeclared = (tenant for tenant in living if tenant.declared_bytes is None and not tenant.exempt)
        largest = max(undeclared, key=lambda tenant: tenant.use.now_bytes, default=None)
        if largest is None or not largest.use.now_bytes:
            return
        held_bytes = sum(tenant.use.now_bytes for tenant in living)
        freeing_bytes = sum(tenant.use.now_bytes for tenant in self._tenants.values()) - held_bytes
        if held_bytes > (self._sold_bytes - self.lacking_bytes) * _NEARLY or (
            largest.use.now_bytes >= _WORTH_KILLING_BYTES
            and available_bytes() + freeing_bytes < _MACHINE_SHORT_BYTES
        ):
            largest.use = largest.use._replace(killed="host")


def available_bytes() -> int:
    return read_counters("/proc/meminfo")[b"MemAvailable"]


def sellable_bytes() -> int:
    """The machine's memory, or a lower limit that the agent lives under, less a reserve for the system."""
    total = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_own_limits()])
    return total - min(max(_LEAST_RESERVE_BYTES, total // 50), total // 2)


def _own_limits() -> list[int]:
    limits = []
    with contextlib.suppress(Unsupported):
        limits.append(read_counters(f"{own_group('memory')}/memory.stat")[b"hierarchical_memory_limit"])
    with contextlib.suppress(Unsupported):
        own = own_group(None)
        texts = (procfs.read(f"{group}/memory.max").strip() for group in (own, *own.parents))
        limits += (int(text) for text in texts if text.isdigit())
    return [limit for limit in limits if limit]
