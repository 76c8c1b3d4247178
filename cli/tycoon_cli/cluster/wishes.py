"""What `up` or `join` was asked for, and the settings that follow from it."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tycoon_cli.cluster import network
from tycoon_cli.cluster.settings import ALL_GPUS, LISTENERS, Settings
from tycoon_core.errors import Conflict, InvalidInput
from tycoon_core.messages.hosts import check_dedication, check_labels
from tycoon_core.tls import ROLE_DOMAIN
from tycoon_core.tokens import BROKER
from tycoon_core.units import format_cores

_READ_BY = {
    "agent": (
        "cpus",
        "mem_bytes",
        "gpu_mask",
        "labels",
        "driver",
        "dedicated",
        "allowed",
        "listen",
        "address",
        "bounds",
    ),
    "broker": ("host_timeout_s", "listen", "address", "bounds"),
    "bank": ("listen", "address", "bounds"),
}
"""The settings that each service reads once, when it starts."""


class Wishes(NamedTuple):
    """None keeps what the home had, and an empty value or 0 goes back to the default."""

    port: int | None = None
    cpus: int | None = None
    labels: Mapping[str, str] | None = None
    driver: str | None = None
    redis_url: str | None = None
    listen: str | None = None
    advertise: str | None = None
    dedicated: str | None = None
    allowed: list[str] | None = None
    host_timeout_s: float | None = None
    mem_bytes: int | None = None
    gpus: str | None = None
    visible_gpus: str | None = None
    """The caller's CUDA_VISIBLE_DEVICES, which stands in for `gpus` in a home that has made no choice."""
    limits: Mapping[str, float] = {}
    """The fields of `Bounds` that are to change."""

    def check(self) -> None:
        if self.port is not None and not 0 <= self.port <= 65536 - len(LISTENERS):
            raise InvalidInput(f"The port must be from 0 to {65536 - len(LISTENERS)}, not {self.port}.")
        cores = len(os.sched_getaffinity(0))
        if self.cpus is not None and not 1 <= self.cpus <= cores:
            raise InvalidInput(f"This machine offers {format_cores(cores)}, so --cpus cannot be {self.cpus}.")
        check_labels(self.labels or {})
        if not 0 <= (self.host_timeout_s or 0) < math.inf:
            raise InvalidInput("The host timeout must be a positive duration.")
        if self.advertise and (network.is_wildcard(self.advertise) or self.advertise.endswith(ROLE_DOMAIN)):
            raise InvalidInput(f"Nobody can connect to {self.advertise}, so it cannot be advertised.")
        if self.listen:
            network.check_listenable(self.listen)
        if self.gpus and self.gpus != ALL_GPUS:
            from tycoon_hostagent.gpu import discovery  # Slow to import, and seldom needed.

            discovery.check_choice(self.gpus)

    def applied_to(self, before: Settings) -> Settings:
        changes = {
            name: value
            for name, value in self._asdict().items()
            if name in Settings.__struct_fields__ and value is not None
        }
        local = msgspec.structs.replace(before, **changes)
        local.bounds = msgspec.structs.replace(before.bounds, **self.limits)
        if local.gpus is None:
            local.gpus = self.visible_gpus
        if local.cpus == len(os.sched_getaffinity(0)):
            local.cpus = None
        local.host_timeout_s, local.mem_bytes = local.host_timeout_s or None, local.mem_bytes or None
        if self.dedicated == "" and self.allowed is None:
            local.allowed = []
        check_dedication(local.dedicated, local.allowed)
        if local.joined:
            self._check_for_joined_host(local)
        if local.standby:
            self._check_for_standby()
        if self.listen is not None or self.advertise is not None:
            self._settle_address(local)
        return local

    def _check_for_joined_host(self, local: Settings) -> None:
        assert local.joined
        if self.redis_url is not None or self.host_timeout_s is not None or "keep_journal_s" in self.limits:
            raise Conflict(
                f"{local.host} has joined a cluster, "
                "and --redis, --host-timeout and --keep-journal are for its head.",
                "Run `tycoon up` with them there.",
            )
        if local.joined.credentials and not local.listen:
            raise Conflict(
                "A joined host must listen, or nobody could read its jobs' output.",
                "To take it out of service, run `tycoon down`.",
            )
        if local.listen and not local.joined.credentials:
            raise Conflict(
                "This host joined a cluster on loopback, so it has no certificate to listen with.",
                "Run `tycoon up --listen` on the head, then join with a new invitation.",
            )

    def _check_for_standby(self) -> None:
        of_a_host = (
            self.cpus,
            self.labels,
            self.driver,
            self.dedicated,
            self.allowed,
            self.mem_bytes,
            self.gpus,
        )
        if any(wish is not None for wish in of_a_host) or self.limits.keys() & {
            "max_log_bytes",
            "max_processes",
        }:
            raise Conflict(
                "A standby runs no jobs, so it takes none of a host's options.",
                "To sell this machine too, run `tycoon join` with another TYCOON_HOME.",
            )

    def _settle_address(self, local: Settings) -> None:
        if not local.listen:
            if self.advertise:
                raise InvalidInput("There is nothing to advertise on loopback.", "Add --listen.")
            local.advertise = local.address = ""
            return
        head_url = local.url(BROKER) if local.joined else None
        local.address = local.advertise or network.default_address(local.listen, head_url)
        if not local.joined and not local.authority:
            from tycoon_core import certificates  # Slow to import, and needed once.

            local.authority = certificates.new_authority(local.cluster)


def outdated(before: Settings, after: Settings) -> set[str]:
    """The services that must start again for the change to hold."""
    return {
        service
        for service, names in _READ_BY.items()
        if any(getattr(before, name) != getattr(after, name) for name in names)
    }
