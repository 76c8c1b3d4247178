"""The limits of a service, on a cluster with few descriptors and a cap on its memory."""

import contextlib
import gzip
import http.client
import re
import resource
import select
import socket
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import pytest

from harness import eventually, running_cluster
from test_rest import Reply, Rest
from tycoon_core.routes import JSON, MAX_BODY_BYTES, MSGPACK
from tycoon_core.shapes import MAX_DEPTH, MAX_VALUES

DESCRIPTORS = 256
CALLS = DESCRIPTORS // 4
SPARE_MEMORY_BYTES = 400 << 20
SERVICES = {"broker": "broker", "bank": "bank", "host": "agent"}


@pytest.fixture(scope="module")
def small():
    with running_cluster(
        "--cpus", "1", prefix=["prlimit", f"--nofile={DESCRIPTORS // 2}:{DESCRIPTORS}"]
    ) as cluster:
        services = {each["name"]: each for each in cluster.json("status")["services"]}
        cluster.services = {name: services[process] for name, process in SERVICES.items()}
        for service in cluster.services.values():
            data_kib = re.search(r"VmData:\s*(\d+)", Path(f"/proc/{service['pid']}/status").read_text())[1]
            cap = (int(data_kib) << 10) + SPARE_MEMORY_BYTES
            resource.prlimit(service["pid"], resource.RLIMIT_DATA, (cap, cap))
        yield cluster


@pytest.fixture
def rest(small):
    return Rest(small)


@pytest.fixture
def alice(small):
    yield small.user()
    small.cancel_all()
    small.close()  # Or the idle connections of earlier tests would count.


@pytest.fixture
def dial(small):
    """Opens a connection that lasts until the test ends, and sends the start of a request if given one."""
    with contextlib.ExitStack() as stack:

        def dial(service, line=None, caller=None, length=0):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(30)
            connection.connect(("127.0.0.1", urlsplit(small.services[service]["url"]).port))
            if line:
                token = caller.token(service) if caller else "none"
                head = f"Host: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n"
                connection.sendall(f"{line} HTTP/1.1\r\n{head}\r\n".encode())
            return connection

        yield dial


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return Reply(reply.status, reply.headers, reply.read())


def answered(connections):
    """Those with something to read, or that the service has closed."""
    return select.select(connections, [], [], 0)[0]


@pytest.mark.parametrize(
    ("service", "line", "most"),
    [
        ("broker", "POST /v1/jobs", "48 MiB"),
        ("broker", "POST /v1/quote", "8 MiB"),
        ("broker", "PUT /v1/jobs/1/bid", "1 MiB"),
        ("bank", "POST /v1/transfers", "1 MiB"),
        ("bank", "POST /v1/redemptions", "4 KiB"),
    ],
)
def test_oversized_body_is_refused_before_it_is_sent(dial, alice, service, line, most):
    number, unit = most.split()
    reply = reply_on(dial(service, line, alice, (int(number) << {"KiB": 10, "MiB": 20}[unit]) + 1))
    assert (reply.refusal, most.encode() in reply.body) == ((413, "too_large"), True)


def test_compressed_body_is_refused_unopened(rest, alice):
    bomb = gzip.compress(bytes(1 << 20)) * 1000
    reply = rest(alice, "broker", "POST /v1/jobs", bomb, headers={"Content-Encoding": "gzip"})
    assert (reply.refusal, b"compressed" in reply.body) == ((400, "invalid_input"), True)


def test_body_that_would_swell_past_the_memory_cap_is_refused_with_its_place(rest, alice):
    nodes = 15 << 20
    for media, body in {
        JSON: b'{"command": ["true"], "request": {"one_of": [%s{}]}}' % (b"{}," * nodes),
        MSGPACK: b"\x81\xa7request\x81\xa6one_of\xdd" + nodes.to_bytes(4) + b"\x80" * nodes,
    }.items():
        reply = rest(alice, "broker", "POST /v1/jobs", body, media)
        assert reply.refusal == (413, "too_large")
        assert b"At request.one_of: " in reply.body
        assert f"{MAX_VALUES:,} entries".encode() in reply.body


@pytest.mark.parametrize("depth", [MAX_DEPTH, 100_000])
def test_deep_request_is_refused_with_its_place(rest, alice, depth):
    for media, body in {
        JSON: b'{"request":' + b'{"one_of":[' * depth + b"{}" + b"]}" * depth + b"}",
        MSGPACK: b"\x81\xa7request" + b"\x81\xa6one_of\x91" * depth + b"\x80",
    }.items():
        reply = rest(alice, "broker", "POST /v1/jobs", body, media)
        assert reply.refusal == (400, "invalid_input")
        assert b"At request.one_of[0].one_of[0]" in reply.body


@pytest.mark.parametrize("field", ["after", "tolerate", "prefer", "array", "cwd", "spread"])
def test_huge_text_gets_a_short_refusal(rest, alice, field):
    text = "1," * (4 << 20)
    body = msgspec.msgpack.encode({"command": ["true"], field: [text] if field == "after" else text})
    reply = rest(alice, "broker", "POST /v1/jobs", body, MSGPACK)
    assert (reply.refusal[0], len(reply.body) < 10_000) == (400, True)


def test_largest_honest_job_passes(alice):
    lines = ["a,[{" * 2000] * 4000
    job = alice.submit(
        ["true", *map(str, range(100_000))], each_line=lines, after=[alice.submit(["sleep", "600"])]
    )
    assert job.show().tasks.total == len(lines)


def test_bodies_under_way_are_bounded_for_an_account_and_in_all(small, dial, rest, alice):
    def refusals_of(uploads, count):
        eventually(lambda: len(answered(uploads)) == count)
        replies = [reply_on(each) for each in answered(uploads)]
        assert {(each.refusal, each.headers["Retry-After"]) for each in replies} == {
            ((429, "too_many_bytes"), "1")
        }
        return b"".join(each.body for each in replies)

    uploads = [dial("broker", "POST /v1/jobs", alice, MAX_BODY_BYTES) for _ in range(3)]
    assert b"An account's" in refusals_of(uploads, 2)
    others = [dial("broker", "POST /v1/jobs", small.user(), MAX_BODY_BYTES) for _ in range(4)]
    assert b"Everyone's" in refusals_of(others, 1)
    assert rest(alice, "broker", "POST /v1/jobs", {"command": ["true"]}).status == 200
    for upload in uploads + others:
        upload.close()
    body = b'{"command": ["true"]}'.ljust(20 << 20)
    eventually(lambda: rest(alice, "broker", "POST /v1/jobs", body).status == 200)


def test_account_with_too_many_calls_can_still_cancel_and_holds_up_nobody(small, dial, rest, alice):
    job, extra = alice.submit(["sleep", "600"]), 5
    polls = [dial("broker", f"GET /v1/jobs/{job.id}?wait_s=60", alice) for _ in range(CALLS + extra)]
    eventually(lambda: len(answered(polls)) == extra)
    for poll in answered(polls):
        polls.remove(poll)
        reply = reply_on(poll)
        assert (reply.refusal, reply.headers["Retry-After"]) == ((429, "too_many_calls"), "1")
    assert small.user().submit(["true"]).wait().state == "succeeded"
    assert rest(alice, "broker", f"POST /v1/jobs/{job.id}/cancel").status == 200
    assert {reply_on(poll).json["state"] for poll in polls} == {"cancelled"}


def test_calls_end_with_their_connections(dial, rest, alice):
    line = f"GET /v1/jobs/{alice.submit(['sleep', '600']).id}"
    polls = [dial("broker", f"{line}?wait_s=60", alice) for _ in range(CALLS + 1)]
    eventually(lambda: answered(polls))
    for poll in polls:
        poll.close()
    eventually(lambda: rest(alice, "broker", line).status == 200)


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("start", [b"", b"GET /v1/he", b"GET /v1/health HTTP/1.1\r\nHost: x\r\n\r\n"])
def test_silent_and_idle_strangers_keep_nobody_out_and_displace_no_account(dial, rest, alice, service, start):
    kept = dial("bank", "GET /v1/teams", alice)
    assert reply_on(kept).status == 200
    for _ in range(DESCRIPTORS + 20):
        dial(service).sendall(start)
    assert rest(None, service, "GET /v1/health").status == 200
    assert not answered([kept])
    assert alice.submit(["echo", "hi"]).wait().state == "succeeded"


def test_agent_takes_all_the_descriptors_that_it_may_but_jobs_get_the_usual_limit(small, alice):
    job = alice.submit(["sh", "-c", "ulimit -n"])
    assert (job.wait().state, job.logs()) == ("succeeded", f"{DESCRIPTORS // 2}\n")
    assert resource.prlimit(small.services["host"]["pid"], resource.RLIMIT_NOFILE) == (DESCRIPTORS,) * 2


def test_stalled_log_readers_hold_up_nobody(small, dial, alice):
    size = 12 << 20
    job = alice.submit(["head", "-c", str(size), "/dev/zero"])
    job.wait()
    readers = [dial("broker", f"GET /v1/jobs/{job.id}/logs", alice) for _ in range(8)]
    eventually(lambda: len(answered(readers)) == len(readers))
    other = small.user().submit(["echo", "hello"])
    assert (other.wait().state, other.logs()) == ("succeeded", "hello\n")
    readers[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    assert reply_on(readers[0]).body == bytes(size)


def test_followed_log_breaks_off_once_its_readers_key_is_revoked(small, dial, alice):
    job = alice.submit(["sh", "-c", "while :; do echo more; sleep 0.05; done"])
    reply = http.client.HTTPResponse(dial("broker", f"GET /v1/jobs/{job.id}/logs?follow=true", alice))
    reply.begin()
    assert reply.read(5) == b"more\n"
    small.client().revoke(alice.account)
    with pytest.raises(http.client.IncompleteRead):
        reply.read()


def test_what_is_not_http_is_refused_and_not_logged(small, dial):
    log = small.home / "run/bank.log"
    before = log.read_text()
    many = b"".join(b"X-%d: y\r\n" % number for number in range(60))
    for rest_of_it in (b"Host x\r\n", b"Host: x\r\nX: " + b"y" * 9000 + b"\r\n", b"Host: x\r\n" + many):
        connection = dial("bank")
        connection.sendall(b"GET /v1/health HTTP/1.1\r\n" + rest_of_it + b"\r\n")
        assert reply_on(connection).status == 400
    assert log.read_text() == before
