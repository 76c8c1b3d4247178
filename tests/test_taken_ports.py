"""Another Unix user listens on the loopback port of a service that is down."""

import contextlib
import os
import select
import socket
from urllib.parse import urlsplit

import pytest

import tycoon
from harness import eventually
from tycoon_core import loopback

OTHER_UID = 54321
pytestmark = pytest.mark.skipif(os.geteuid(), reason="only root can make a socket another user's")


@contextlib.contextmanager
def taken(port):
    os.seteuid(OTHER_UID)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    finally:
        os.seteuid(0)
    with listener:
        yield listener


@pytest.mark.parametrize("has_netlink", [True, False])
def test_port_is_trusted_only_while_its_listener_is_the_homes_owner_or_root(
    monkeypatch, tmp_path, has_netlink
):
    if not has_netlink:
        monkeypatch.setattr(loopback, "_ask_netlink", lambda port: set())
        monkeypatch.setattr(loopback, "_netlink_tells", lambda: False)
    with taken(0) as listener:
        place = listener.getsockname()
        ports = loopback.Ports(lambda: [f"http://127.0.0.1:{place[1]}"], tmp_path)
        with pytest.raises(PermissionError, match=f"uid {OTHER_UID}"):
            ports.check(*place)
        os.chown(tmp_path, OTHER_UID, -1)
        ports.check(*place)
    with pytest.raises(ConnectionRefusedError):
        ports.check(*place)


def test_neither_the_agent_nor_a_command_speaks_to_a_false_broker(own_cluster):
    port, log = urlsplit(own_cluster.service("broker")["url"]).port, own_cluster.home / "run/agent.log"
    own_cluster.kill("broker")
    with taken(port) as listener:
        with pytest.raises(tycoon.Unavailable, match=f"uid {OTHER_UID}"):
            own_cluster.client().hosts()
        eventually(lambda: f"uid {OTHER_UID}" in log.read_text())
        assert not select.select([listener], [], [], 0)[0]
