"""A head, a host and a laptop that share nothing but a network."""

import subprocess
import sys

from harness import running_cluster
from network import machines

_SPEAK_PLAINLY = """
import socket, sys
with socket.create_connection((sys.argv[1], sys.argv[2]), 5) as connection:
    connection.sendall(b"GET /v1/health HTTP/1.1\\r\\nHost: head\\r\\n\\r\\n")
    print(connection.recv(15))
"""


def answers_plainly(machine, address, port):
    argv = [*machine.prefix, sys.executable, "-c", _SPEAK_PLAINLY, address, port]
    return b"200 OK" in subprocess.run(argv, capture_output=True, check=False).stdout


def test_three_machines_make_a_cluster_over_ipv4_and_ipv6():
    with (
        machines(3) as (first, second, third),
        running_cluster("--cpus", "1", "--listen", prefix=first.prefix) as head,
    ):
        url, _, port = head.service("broker")["url"].rpartition(":")
        assert url == f"https://{first.address}"
        assert answers_plainly(first, "127.0.0.1", port)
        assert not answers_plainly(third, first.address, port)

        token, node = head.invite("--host", "--uses", "2"), head.guest(second.prefix)
        assert b"--name" in node.cli("join", token, check=False).stderr  # The namespaces share a hostname.
        node.cli("join", token, "--name", "node")
        assert node.service("agent")["url"] == f"https://{second.address}:7422"
        assert b"cannot listen on" in node.cli("up", "--listen", third.address, check=False).stderr

        head.cli("up", "--advertise", f"[{first.address6}]")
        node.cli("join", token, "--listen", second.address6)
        laptop = head.login("ada", prefix=third.prefix)
        assert {host["url"].rpartition(":")[0] for host in laptop.json("hosts")} == {
            f"https://[{first.address6}]",
            f"https://[{second.address6}]",
        }
        head.kill("agent")
        assert second.address6.encode() in laptop.cli("run", "--", "ip", "address").stdout


def test_head_reads_its_own_logs_though_it_cannot_reach_what_it_advertises():
    options = ("--cpus", "1", "--listen", "0.0.0.0", "--advertise", "10.99.0.1")
    with machines(1) as (only,), running_cluster(*options, prefix=only.prefix) as head:
        assert head.cli("run", "--", "echo", "hi").stdout == b"hi\n"
