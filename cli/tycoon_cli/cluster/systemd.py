"""systemd units for a home. Once they are installed, `up` and `down` act through systemd.

The units run what `up` runs, under the same pid files, so `status` and `doctor` need not know about them.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tycoon.home import Home, xdg_folder
from tycoon_cli.cluster import redis_server, scope, settings
from tycoon_cli.cluster.settings import Settings
from tycoon_core.errors import Conflict, Unavailable
from tycoon_core.tls import fingerprint

_BARE_WORD = re.compile(r"[A-Za-z0-9_./=:-]+")
_UNSAFE_IN_PROGRAM = re.compile(r"""['"\\\x00-\x1f\x7f]""")


class Units(NamedTuple):
    """One home's units in the system's manager, or in the user's."""

    home: Home
    for_user: bool

    @property
    def folder(self) -> Path:
        if self.for_user:
            return xdg_folder("XDG_CONFIG_HOME", "~/.config").with_name("systemd") / "user"
        return Path("/etc/systemd/system")

    @property
    def target(self) -> str:
        """Named after the home, since a machine may have several."""
        return f"tycoon-{fingerprint(os.fsencode(self.home.path.resolve())).hex()[:6]}.target"

    def name(self, service: str) -> str:
        return self.target.replace(".target", f"-{service}.service")

    def texts(self, local: Settings) -> dict[str, str]:
        """Each unit file by its name."""
        units = {self.name(service): self._service(local, service) for service in local.services}
        target = [
            "[Unit]",
            f"Description=Tycoon on {local.host}",
            f"Wants={' '.join(units)}",
            "",
            "[Install]",
            f"WantedBy={'default' if self.for_user else 'multi-user'}.target",
        ]
        return {name: "\n".join(lines) + "\n" for name, lines in (units | {self.target: target}).items()}

    def _service(self, local: Settings, service: str) -> list[str]:
        if _UNSAFE_IN_PROGRAM.search(sys.executable):
            raise Conflict(
                f"systemd runs no program with a quote or a backslash in its path, as {sys.executable} has.",
                "Install Tycoon in another folder.",
            )
        home = str(self.home.path)
        # Variables are expanded in arguments, but neither in the program's path nor in other settings.
        words = [sys.executable, "-P", "-m", "tycoon_cli.cluster.launch", service, home.replace("$", "$$")]
        earlier = [self.name(other) for other in local.services[: local.services.index(service)]]
        network = [] if self.for_user else ["network-online.target"]
        settings_by_section = {
            "Unit": {
                "Description": f"Tycoon {service} on {local.host}",
                "PartOf": self.target,
                "Wants": " ".join(network),
                "After": " ".join([*network, *earlier]),
                # systemd takes no escapes here, and without the line a late mount only costs a restart.
                "RequiresMountsFor": "" if "\\" in _quote(home) else _quote(home),
                "StartLimitIntervalSec": "0",
            },
            "Service": {
                "ExecStart": " ".join(map(_quote, words)),
                "User": "" if self.for_user or not os.geteuid() else settings.own_user(),
                "Restart": "always",
                "RestartSec": "2",
                **_particulars(service),
            },
        }
        lines = []
        for section, values in settings_by_section.items():
            lines += [f"[{section}]", *(f"{name}={value}" for name, value in values.items() if value), ""]
        return lines[:-1]

    def control(self, *words: str) -> None:
        done = self._systemctl(*words)
        if done.returncode:
            raise Unavailable(
                f"`{' '.join(done.args)}` failed: {' '.join(done.stderr.split())}",
                "It takes a running systemd, and root unless the units are made with --user.",
                code="systemd_failed",
            )

    def is_active(self, service: str) -> bool:
        """Not while it waits to be restarted."""
        return self._systemctl("is-active", "--quiet", self.name(service)).returncode == 0

    def _systemctl(self, *words: str) -> subprocess.CompletedProcess[str]:
        if not shutil.which("systemctl"):
            raise Unavailable(
                "There is no systemctl on PATH.",
                "Without systemd, run `tycoon up` at boot.",
                code="systemd_failed",
            )
        argv = ["systemctl", *(["--user"] if self.for_user else []), *words]
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)


def installed(home: Home) -> Units | None:
    candidates = Units(home, for_user=False), Units(home, for_user=True)
    return next((units for units in candidates if os.path.exists(units.folder / units.target)), None)


def _particulars(service: str) -> dict[str, str]:
    if service == "redis":  # systemd's own PATH may lack the server that wrote the data.
        return {"Environment": _quote(f"PATH={os.path.dirname(os.path.abspath(redis_server.obtain()))}")}
    if service != "agent":
        return {}
    return {
        # Stopping the agent must spare the keeper and the jobs, and a job out of memory must spare the agent.
        "KillMode": "process",
        "OOMPolicy": "continue",
        # On cgroup v2 a unit cannot start again while jobs live in its sub-groups, so there the agent moves
        # to a scope of its own. On v1 it stays, and systemd must leave its groups alone.
        "Delegate": "" if scope.has_cgroup_v2() else "yes",
    }


def _quote(word: str) -> str:
    """As systemd.syntax(7) has it, with specifiers escaped."""
    if _BARE_WORD.fullmatch(word):
        return word
    spelt = (
        char
        if char.isprintable() and char not in '"\\'
        else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
        for char in word.replace("%", "%%")
    )
    return f'"{"".join(spelt)}"'
