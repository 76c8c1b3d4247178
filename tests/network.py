"""Machines as network namespaces on one bridge, with no way out to this machine's own interfaces."""

import contextlib
import os
import secrets
import shutil
import subprocess
from typing import NamedTuple

import pytest


class Machine(NamedTuple):
    """`prefix` runs a command there. It uses nsenter, since `ip netns exec` would hide the cgroups."""

    address: str
    address6: str
    prefix: list[str]


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def machines(count):
    """That many machines, which reach each other and nothing else. Skips the test if they cannot be made."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nsenter")):
        pytest.skip("network namespaces take root, ip and nsenter")
    switch = f"tycoon-test-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:

        def add_namespace(name):
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)

        try:
            add_namespace(switch)
            _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge", "mcast_snooping", "0")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"no network namespaces here: {error.stderr.decode()}")
        made = []
        for number in range(1, count + 1):
            name, port = f"{switch}-{number}", f"port{number}"
            machine = Machine(f"10.77.0.{number}", f"fd77::{number}", ["nsenter", f"--net=/run/netns/{name}"])
            add_namespace(name)
            _ip("-n", switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", name)
            _ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            _ip("-n", name, "address", "add", f"{machine.address}/24", "dev", "eth0")
            _ip("-n", name, "address", "add", f"{machine.address6}/64", "dev", "eth0", "nodad")
            for link in ("lo", "eth0"):
                _ip("-n", name, "link", "set", link, "up")
            made.append(machine)
        yield made
