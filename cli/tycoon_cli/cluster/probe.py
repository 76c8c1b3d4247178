"""Finds out which driver an agent would get, by opening one as an agent does and closing it again.

That takes a process of its own: on cgroup v2 a driver moves its caller, and wants it alone in a scope.
"""

import contextlib
import secrets
import subprocess
import sys

import msgspec

from tycoon_cli.cluster import scope
from tycoon_core.errors import Unavailable
from tycoon_hostagent.drivers import open_driver
from tycoon_hostagent.drivers.base import Unsupported
from tycoon_hostagent.drivers.cgroup import own_group


class Verdict(msgspec.Struct):
    """The best driver that works, and why each better one does not."""

    driver: str
    passed_over: dict[str, str]


def best_driver() -> Verdict:
    argv = [*scope.launcher(), sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        argv,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # Out of reach of Ctrl-C, so that it always removes its groups.
    ) as child:
        verdict, errors = child.communicate()
    if child.returncode:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(
            f"The drivers could not be tried: {last_words}", "Use `tycoon up --driver duty-cycle`."
        )
    return msgspec.json.decode(verdict, type=Verdict)


def _try_drivers() -> Verdict:
    group = f"tycoon-probe-{secrets.token_hex(6)}"
    driver, passed_over = open_driver("auto", group, [], 1)
    driver.close()
    # A driver that failed halfway may have made a group.
    for controller in (None, "cpu", "cpuacct", "memory", "pids"):
        with contextlib.suppress(Unsupported, OSError):
            (own_group(controller) / group).rmdir()
    return Verdict(driver.name, passed_over)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_try_drivers()))
