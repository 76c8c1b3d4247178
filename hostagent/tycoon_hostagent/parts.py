"""What an agent is configured with, and the parts that it builds from that and its stored state."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_core import loopback, tokens
from tycoon_core.bounds import Bounds
from tycoon_core.files import make_private_folder
from tycoon_core.messages import link
from tycoon_core.signing import Key
from tycoon_hostagent import capabilities, gpu, memory, nvml
from tycoon_hostagent.cashier import Cashier
from tycoon_hostagent.drivers import open_driver
from tycoon_hostagent.drivers.cgroup import remove_group
from tycoon_hostagent.holdings import Holdings
from tycoon_hostagent.keeper_link import KeeperLink
from tycoon_hostagent.process_cap import ProcessCap
from tycoon_hostagent.progress import ProgressFiles
from tycoon_hostagent.state import HostState, JobState, StateFile
from tycoon_hostagent.uploads import Uploads

log = logging.getLogger(__name__)
_STATE_FILE = "state.sqlite"
EARLIER_BOOT = ""
"""The keeper's lineage of a job whose pid and clock readings mean nothing any more."""


class AgentConfig(NamedTuple):
    """`cores` and `mem_bytes` are what to sell, or None for all. `driver` is a name, or `auto`."""

    cluster: str
    name: str
    key: Key
    bank_key: bytes
    folder: Path
    url: str
    broker_url: str
    bank_url: str
    cores: int | None
    driver: str
    labels: dict[str, str]
    bounds: Bounds
    ca: str | None = None
    dedicated: str = ""
    allowed: tuple[str, ...] = ()
    mem_bytes: int | None = None


def jobs_left(folder: Path) -> list[int]:
    """The jobs that a stopped agent left running."""
    if not (folder / _STATE_FILE).exists():
        return []
    with contextlib.closing(StateFile(folder / _STATE_FILE)) as state:
        return [job.terms.id for job in state.load(JobState) if not job.status.finished]


class Parts:
    def __init__(self, config: AgentConfig, send: Callable[[link.FromHost], None]) -> None:
        self.folder, self.bounds = make_private_folder(config.folder), config.bounds
        make_private_folder(self.folder / "logs")
        self.state = StateFile(self.folder / _STATE_FILE)
        self.host = next(iter(self.state.load(HostState)), None) or HostState()
        # A copy of the folder counts as another boot, so that it never takes the original's jobs for its own.
        inode = self.folder.stat().st_ino
        boot = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{inode}"
        self.inherited = self.state.load(JobState)
        jobs = [job for job in self.inherited if not job.status.finished]
        for job in jobs if boot != self.host.boot else ():
            job.keeper_lineage = EARLIER_BOOT
            self.state.touch(job)  # Stored with the new boot, so that the next agent knows it too.
        # The last CPUs are sold, since interrupts tend to land on the first.
        self.cpus = sorted(os.sched_getaffinity(0))[-(config.cores or 0) :]
        # Jobs that are still running can only be found by the driver that started them.
        has_jobs = any(job.keeper_lineage != EARLIER_BOOT for job in jobs)
        cards, group = gpu.discover(), f"tycoon-{self.host.identity}-{inode}"
        self.driver, passed_over = open_driver(
            self.host.driver if has_jobs else config.driver,
            group,
            self.host.driver_roots if has_jobs else [],
            len(self.cpus),
            cards=bool(cards or nvml.list_cards()),
        )
        for name, reason in passed_over.items():
            log.info("Not using %s: %s", name, reason)
        for root in set(self.host.driver_roots) - set(self.driver.roots):
            if os.path.basename(root) == group:  # Left by a killed agent that was started elsewhere.
                with contextlib.suppress(OSError):
                    remove_group(root)
        self.process_cap = ProcessCap(self.driver, config.bounds.max_processes)
        self.host.boot, self.host.driver, self.host.driver_roots = boot, self.driver.name, self.driver.roots
        self.progress = ProgressFiles(self.host.progress_folder, config.key.secret)
        self.host.progress_folder = self.progress.folder
        self.state.save(self.host)
        urls = {tokens.BROKER: config.broker_url, tokens.BANK: config.bank_url}
        self.session = Session(
            config.cluster, tokens.host_principal(config.name), config.key, urls, config.ca
        )
        self.session.clock_skew_s = self.host.clock_skew_s
        self.transport = AsyncTransport(loopback.Ports(self.session.own_urls))
        self.cashier = Cashier(self.state, self.session, self.transport, config.key, config.bank_key, send)
        self.keeper = KeeperLink(self.folder)
        self.uploads = Uploads(self.folder, self.session, self.transport)
        self.linked_at = math.inf
        """Since when there has been a link to the broker, on the monotonic clock."""
        mem_bytes = min(memory.sellable_bytes(), config.mem_bytes or sys.maxsize)
        self.holdings = Holdings(
            self.driver, memory.MemoryGuard(self.driver, mem_bytes), gpu.Gpus(self.driver, cards)
        )
        self.offer = link.Offer(
            epoch=f"{self.host.identity}/{boot}",
            url=config.url,
            driver=self.driver.name,
            cores=len(self.cpus),
            mem_bytes=mem_bytes,
            labels=config.labels,
            detected=capabilities.detect(len(self.cpus), mem_bytes),
            dedicated=config.dedicated,
            allowed=list(config.allowed),
            cards=cards,
            runs_batches=self.driver.pids_root is not None,
        )

    def update_cards(self) -> None:
        detected = capabilities.detect(self.offer.cores, self.offer.mem_bytes)
        self.offer = msgspec.structs.replace(self.offer, cards=self.holdings.gpus.offers, detected=detected)
