"""Checks that this machine can run jobs: its kernel, its cards and its Unix users."""

import os
import pwd
from collections.abc import Iterator

from tycoon_cli.checks.findings import Finding
from tycoon_cli.checks.services import Services
from tycoon_cli.cluster import probe
from tycoon_core import routes
from tycoon_core.tokens import BANK
from tycoon_hostagent import procfs

_DUTY_CYCLE = "duty-cycle"


class Machine:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._driver = ""
        """As the check of the driver has found it."""

    def driver(self) -> Iterator[Finding]:
        best, host = probe.best_driver(), self._services.own_host()
        active = host.driver if host else None
        chosen = local.driver if (local := self._services.local) else "auto"
        name = self._driver = active or (best.driver if chosen == "auto" else chosen)
        detail = f"{name} is active" if active else f"`tycoon up` would use {name}"
        detail += "." if chosen == "auto" else ", as --driver asked."
        notes = [f"Not {other}: {reason}." for other, reason in best.passed_over.items() if other != active]
        if not active and name in best.passed_over:
            yield Finding("driver", "fail", detail, "Run `tycoon up --driver auto`.", notes)
        elif name not in (best.driver, *best.passed_over):
            hint = f"For {best.driver}, run `tycoon down`, then `tycoon up --driver auto`."
            yield Finding("driver", "warn", detail, hint, notes)
        elif name == _DUTY_CYCLE:
            hint = "For finer shares, run as root or in a systemd session that delegates the cpu controller."
            yield Finding("driver", "warn", detail, hint, notes)
        else:
            yield Finding("driver", "ok", detail, notes=notes)

    def gpus(self) -> Iterator[Finding]:
        cards = host.cards if (host := self._services.own_host()) else []
        if faults := [f"GPU {card.index}: {card.fault}" for card in cards if card.fault]:
            hint = "See `nvidia-smi` and `dmesg`. A card is sold again as soon as it works."
            yield Finding("gpus", "fail", "Some cards are off sale for a fault.", hint, faults)
        elif cards:
            yield Finding("gpus", "ok", "Every card on sale answers.")

    def proc(self) -> Iterator[Finding]:
        task = f"/proc/self/task/{os.getpid()}"
        if any(procfs.read_ids(f"{task}/schedstat")):
            yield Finding("schedstat", "ok", "The kernel shows how long threads wait for a core.")
        else:
            detail = "The kernel does not show waits for a core, so demand is measured roughly."
            yield Finding("schedstat", "warn", detail, "Use a kernel with CONFIG_SCHED_INFO.")
        if os.path.exists(f"{task}/children"):
            yield Finding("children", "ok", "The kernel lists each process's children.")
        else:
            yield Finding(
                "children",
                "fail" if self._driver == _DUTY_CYCLE else "warn",
                "The kernel does not list children, so duty cycling cannot find a job's processes.",
                "Use a cgroup driver, or a kernel with CONFIG_PROC_CHILDREN.",
            )

    def _agent_uid(self) -> int:
        pid = self._services.pids.get("agent")
        return os.stat(f"/proc/{pid}").st_uid if pid else os.geteuid()

    def user(self) -> Iterator[Finding]:
        uid = self._agent_uid()
        try:
            name = pwd.getpwuid(uid).pw_name
        except KeyError:
            detail = f"The user id {uid} has no name, and jobs need one to run as."
            yield Finding("user", "fail", detail, "Run Tycoon as a user that is in /etc/passwd.")
            return
        if uid:
            detail = f"The agent is not root, so it can run jobs only as {name}."
            yield Finding("user", "warn", detail, "To serve other Unix users, run `tycoon up` as root.")
        else:
            yield Finding("user", "ok", "As root, the agent can run each job as its account's Unix user.")

    def accounts(self) -> Iterator[Finding]:
        if not {BANK, "redis"} <= self._services.answering:
            return
        agent_uid, notes = self._agent_uid(), []
        for account in self._services.ask(BANK, routes.ACCOUNTS):
            try:
                if agent_uid not in (0, pwd.getpwnam(account.unix_user).pw_uid):
                    notes.append(f"{account.name}: the agent cannot become {account.unix_user}.")
            except KeyError:
                notes.append(f"{account.name}: there is no Unix user {account.unix_user}.")
        if notes:
            hint = "Add the Unix user, or run `tycoon account set NAME --unix-user USER`."
            yield Finding("accounts", "warn", "Some accounts cannot run jobs here.", hint, notes)
        else:
            yield Finding("accounts", "ok", "Every account has a Unix user here.")
