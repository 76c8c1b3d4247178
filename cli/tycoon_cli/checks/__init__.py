"""The doctor's checks. They start no service and repair nothing."""

from functools import partial

from tycoon.home import Home
from tycoon_cli.checks import files, findings
from tycoon_cli.checks.findings import Finding
from tycoon_cli.checks.machine import Machine
from tycoon_cli.checks.services import Services
from tycoon_core.errors import TycoonError


def examine(home: Home) -> list[Finding]:
    found = findings.of("home", partial(files.ownership, home)) + findings.of(
        "keys", partial(files.keys, home)
    )
    try:
        services = Services(home)
    except (TycoonError, OSError) as error:
        return [*found, findings.fault("settings", error)]
    local, machine = services.local, Machine(services)
    checks: dict[str, findings.Check] = {"services": services.health}
    if local or not services.has_cluster:  # Otherwise the cluster is someone else's to look after.
        checks |= {
            "redis": services.redis,
            "network": services.network,
            "driver": machine.driver,
            "gpus": machine.gpus,
            "proc": machine.proc,
            "disk": partial(files.room, home),
            "user": machine.user,
            "accounts": machine.accounts,
        }
    if local and local.joined:  # The books are the head's to look after.
        del checks["redis"], checks["accounts"]
    if local and local.standby:  # It runs no jobs.
        checks = {name: checks[name] for name in ("services", "redis", "network")}
    return found + [each for name, check in checks.items() for each in findings.of(name, check)]
