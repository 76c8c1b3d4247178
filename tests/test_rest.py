"""The three services over plain HTTP, as curl sees them: the contract, who may do what, and bad input."""

import base64
import contextlib
import http.client
import json
import socket
import time
from typing import NamedTuple

import msgspec
import openapi_spec_validator
import pytest

import tycoon
from harness import eventually
from tycoon.home import Home
from tycoon_core import signing
from tycoon_core.routes import JSON, MAX_BODY_BYTES, MSGPACK
from tycoon_core.tokens import Token

SERVICES = ["broker", "bank", "host"]
ENCODERS = {JSON: lambda body: json.dumps(body).encode(), MSGPACK: msgspec.msgpack.encode}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    @property
    def refusal(self):
        """The status and code of what must be an RFC 9457 problem."""
        assert self.headers["Content-Type"] == "application/problem+json", self.body
        problem = json.loads(self.body)
        assert (problem["status"], problem["title"] > "", problem["detail"] > "") == (self.status, True, True)
        return self.status, problem["code"]


class Rest:
    def __init__(self, cluster):
        self.addresses = Home(cluster.home).addresses()
        self.audiences = {audience.partition(":")[0]: audience for audience in self.addresses.urls}

    def __call__(self, caller, service, line, body=None, media=JSON, headers=None):
        """`caller` is a client, a token or None. Bytes, or an iterator of them, are sent as they are."""
        audience = self.audiences[service]
        token = caller.token(audience) if isinstance(caller, tycoon.Client) else caller
        headers = {"Content-Type": media, **(headers or {})}
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        address = self.addresses.urls[audience].removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
            connection.request(
                *line.split(), ENCODERS[media](body) if isinstance(body, dict) else body, headers
            )
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())


@pytest.fixture
def rest(cluster):
    return Rest(cluster)


@pytest.fixture
def alice(cluster):
    return cluster.user(income=0, balance=100)


@pytest.fixture
def job(alice):
    """A running job of Alice's."""
    job = alice.submit(["sh", "-c", "echo hunter2; exec sleep 600"], bid=5)
    eventually(job.logs)
    return job


def readable(service, client, job):
    return f"GET /v1/accounts/{client.account}" if service == "bank" else f"GET /v1/jobs/{job.id}"


@pytest.mark.parametrize("service", SERVICES)
def test_openapi_document_is_valid_and_every_route_in_it_needs_a_token(rest, service):
    document = rest(None, service, "GET /openapi.json").json
    openapi_spec_validator.validate(document)
    assert ("/v1/jobs/{id}/bid" in document["paths"]) == (service != "bank")
    assert rest(None, service, "GET /v1/health").json["version"] == tycoon.__version__
    for path in document["paths"].keys() - {"/v1/health"}:
        for method in document["paths"][path]:
            reply = rest(None, service, f"{method.upper()} {path.format(id=1, name='x')}")
            assert (reply.refusal, reply.headers["WWW-Authenticate"]) == ((401, "unauthenticated"), "Bearer")


@pytest.mark.parametrize("service", SERVICES)
def test_unknown_route_and_wrong_method_are_problems(rest, service):
    assert rest(None, service, "GET /v2/jobs").refusal == (404, "not_found")
    reply = rest(None, service, "DELETE /v1/health")
    assert (reply.refusal, reply.headers["Allow"]) == ((405, "wrong_method"), "GET")


def test_job_runs_from_plain_json(rest, alice):
    command = ["sh", "-c", 'printf "$0"; printf err >&2', {"raw": base64.b64encode(b"\xff").decode()}]
    path = "/v1/jobs/{id}".format(
        **rest(alice, "broker", "POST /v1/jobs", {"command": command, "cwd": "/"}).json
    )
    assert rest(alice, "broker", f"GET {path}/logs?follow=true&stream=stdout").body == b"\xff"
    ended = rest(alice, "broker", f"GET {path}?wait_s=20").json
    assert (ended["state"], ended["command"]) == ("succeeded", command)
    packed = rest(alice, "broker", f"GET {path}", headers={"Accept": MSGPACK})
    assert (packed.headers["Content-Type"], msgspec.msgpack.decode(packed.body)["id"]) == (
        MSGPACK,
        ended["id"],
    )
    assert rest(alice, "broker", f"GET {path}/output?offset=1").refusal == (400, "invalid_input")


@pytest.mark.parametrize("service", SERVICES)
def test_only_a_genuine_current_token_for_this_service_is_accepted(cluster, rest, alice, job, service):
    key = signing.Key(Home(cluster.home).identity(alice.account).secret_key)
    token = Token(rest.addresses.cluster, alice.account, rest.audiences[service], time.time() + 600)
    admin = cluster.client().account

    def signed(by=key, **changes):
        return signing.to_text(by.sign(msgspec.structs.replace(token, **changes)))

    altered = msgspec.msgpack.encode(msgspec.structs.replace(token, subject=admin))
    codes = {
        signed(by=signing.Key.generate()): "bad_signature",
        signed(subject=admin): "bad_signature",
        signing.to_text(signing.Signed(altered, key.sign(token).signature)): "bad_signature",
        signed(subject="nobody-here"): "unknown_account",
        signed(expires_at=time.time() - 60): "token_expired",
        signed(expires_at=time.time() + 1e9): "token_expired",
        signed(expires_at=float("nan")): "token_expired",
        signed(cluster="another"): "wrong_audience",
        **{
            signed(audience=rest.audiences[other]): "wrong_audience" for other in SERVICES if other != service
        },
        **dict.fromkeys(["", "é", "AAAA", "A" * 4000, signed()[:-8]], "malformed"),
    }
    line = readable(service, alice, job)
    assert rest(signed(), service, line).status == 200
    for text, code in codes.items():
        assert rest(text, service, line).refusal == (401, code)


def test_replaced_key_stops_working_everywhere(rest, market, alice, job):
    change = {"public_key": base64.b64encode(signing.Key.generate().public).decode()}
    assert rest(market, "bank", f"PATCH /v1/accounts/{alice.account}", change).status == 200
    for service in SERVICES:
        eventually(lambda service=service: rest(alice, service, readable(service, alice, job)).status == 401)


@pytest.mark.parametrize("service", ["broker", "host"])
def test_only_the_owner_may_bid(cluster, rest, market, alice, job, service):
    line, stranger = f"PUT /v1/jobs/{job.id}/bid", cluster.user()
    eventually(lambda: rest(stranger, service, readable(service, stranger, job)).status == 200)
    for caller in (stranger, market):
        assert rest(caller, service, line, {"bid": 99}).refusal == (403, "forbidden")
    assert rest(alice, "host", f"GET /v1/jobs/{job.id}").json["bid"] == 5
    assert rest(alice, service, line, {"bid": 7}).json["bid"] == 7
    eventually(lambda: job.show().bid == rest(alice, "host", f"GET /v1/jobs/{job.id}").json["bid"] == 7)
    assert rest(alice, service, "PUT /v1/jobs/999999999/bid", {"bid": 1}).refusal == (404, "unknown_job")
    for text in ("-1", "x", "9" * 30, "%ff"):
        assert rest(alice, service, f"GET /v1/jobs/{text}").refusal == (400, "invalid_input")


def test_commands_logs_and_accounts_are_private(cluster, rest, market, alice, job):
    stranger, path = cluster.user(), f"/v1/jobs/{job.id}"
    eventually(lambda: rest(stranger, "host", f"GET {path}").status == 200)
    for service, line in [
        ("broker", f"GET {path}"),
        ("host", f"GET {path}"),
        ("broker", "GET /v1/jobs?everyone=1"),
    ]:
        seen = rest(stranger, service, line).body
        assert (alice.account.encode() in seen, b"hunter2" in seen) == (True, False)
        assert b"hunter2" in rest(market, service, line).body
    key = base64.b64encode(bytes(32)).decode()
    for service, line, body in [
        ("broker", f"GET {path}/logs", None),
        ("broker", f"GET {path}/output", None),
        ("host", f"GET {path}/output", None),
        ("broker", f"POST {path}/cancel", None),
        ("broker", "GET /v1/link", None),
        ("bank", "GET /v1/accounts", None),
        ("bank", "GET /v1/directory", None),
        ("bank", f"GET /v1/accounts/{alice.account}", None),
        ("bank", f"GET /v1/accounts/{alice.account}/statement", None),
        ("bank", f"PATCH /v1/accounts/{stranger.account}", {"admin": True}),
        ("bank", "POST /v1/accounts", {"name": "mallory", "public_key": key}),
        ("bank", "POST /v1/vouchers", {}),
        ("bank", "POST /v1/claims", {}),
    ]:
        assert rest(stranger, service, line, body).refusal == (403, "forbidden"), line
    assert (market.logs(job.id), job.show().state) == ("hunter2\n", "running")


@pytest.mark.parametrize("media", [JSON, MSGPACK])
def test_bad_numbers_are_refused_and_change_nothing(rest, market, alice, job, media):
    account, key = f"/v1/accounts/{alice.account}", bytes(32) if media == MSGPACK else "A" * 43 + "="
    requests = [
        (alice, "broker", "POST /v1/jobs", {"command": ["true"]}, "bid budget cpus mem_bytes time_s umask"),
        (alice, "broker", f"PUT /v1/jobs/{job.id}/bid", {}, "bid"),
        (alice, "host", f"PUT /v1/jobs/{job.id}/bid", {}, "bid"),
        (alice, "bank", "POST /v1/transfers", {"to": market.account}, "credits"),
        (market, "bank", f"PATCH {account}", {}, "income savings_cap"),
        (market, "bank", "POST /v1/accounts", {"name": "new", "public_key": key}, "income balance"),
    ]
    numbers = [-1, -0.5, float("nan"), float("inf"), float("-inf"), 1e300, 2**64 - 1, 1e-12, True, "1", [1]]
    for caller, service, line, body, fields in requests:
        for field in fields.split():
            for number in numbers:
                reply = rest(caller, service, line, body | {field: number}, media)
                assert reply.refusal == (400, "invalid_input"), (line, field, number)
    assert [(each.id, each.bid) for each in alice.jobs()] == [(job.id, 5)]
    assert (alice.balance().balance, alice.balance().income) == (100, 0)
    assert "new" not in [each.name for each in market.accounts()]


def test_bad_queries_are_refused(rest, alice, job):
    queries = [f"jobs/{job.id}?wait_s", f"jobs/{job.id}/output?offset", "jobs?limit", "jobs?finished"]
    queries += ["quote?cpus", "quote?bid", "quote?time_s", "jobs?misspelt"]
    for value in ("-2", "nan", "inf", "1e300", "9" * 30, "", "%ff"):
        for query in queries:
            assert rest(alice, "broker", f"GET /v1/{query}={value}").refusal == (400, "invalid_input"), query
        statement = f"GET /v1/accounts/{alice.account}/statement?limit={value}"
        assert rest(alice, "bank", statement).refusal == (400, "invalid_input")


@pytest.mark.parametrize("service", SERVICES)
def test_malformed_deep_and_oversized_bodies_are_refused(rest, alice, job, service):
    line, field = {
        "broker": ("POST /v1/jobs", b"command"),
        "bank": ("POST /v1/transfers", b"memo"),
        "host": (f"PUT /v1/jobs/{job.id}/bid", b"bid"),
    }[service]
    bodies = {
        JSON: [
            b"",
            b"{",
            b"null",
            b"\xff",
            b'{"bdi": 1}',
            b'{"\\ud800": 1}',
            b'{"%s":' % field + b"[" * 10**6,
        ],
        MSGPACK: [b"", b"\xc1", b"\xdf\xff\xff\xff\xff", b"\x81\xa1\xff\x01"],
    }
    start = b"\x81" + msgspec.msgpack.encode(field.decode())
    bodies[MSGPACK] += [start + b"\x91" * 10**6, start + b"\xdd\xff\xff\xff\xff"]
    for media, malformed in bodies.items():
        for body in malformed:
            assert rest(alice, service, line, body, media).refusal == (400, "invalid_input"), body[:30]
    oversized = b" " * (MAX_BODY_BYTES + 1)
    for body in (oversized, iter([oversized])):
        assert rest(alice, service, line, body).refusal == (413, "too_large")
    assert [(each.id, each.bid) for each in alice.jobs()] == [(job.id, 5)]


def test_submission_applies_once_per_idempotency_key(cluster, rest, alice, tmp_path):
    spec = {"command": ["sh", "-c", "echo ran >> runs"], "cwd": str(tmp_path)}

    def submit(caller, body, key="nightly", media=JSON):
        return rest(caller, "broker", "POST /v1/jobs", body, media, {"Idempotency-Key": key})

    first = submit(alice, spec).json["id"]
    alice.wait(first)
    again = submit(alice, spec, media=MSGPACK).json
    assert (again["id"], again["state"]) == (first, "succeeded")
    assert submit(alice, spec | {"bid": 1}).refusal == (409, "key_reused")
    for key in ("", "two words", "k" * 129):
        assert submit(alice, spec, key).refusal == (400, "invalid_input")
    assert [job.id for job in alice.jobs()] == [first]
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert submit(cluster.user(), spec).json["id"] != first


def test_caller_that_holds_its_body_back_is_told_to_go_on(rest, market):
    host, port = rest.addresses.urls["broker"].removeprefix("http://").split(":")
    head = f"POST /v1/quote HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {market.token()}\r\n"
    with socket.create_connection((host, port), 30) as caller, caller.makefile("rb") as replies:
        caller.sendall(f"{head}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode())
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        caller.sendall(b"{}")
        assert replies.readline() == b"HTTP/1.1 200 OK\r\n"


def test_name_in_a_path_is_unquoted_once(rest, market):
    assert "'a/b%41 c'" in rest(market, "bank", "GET /v1/accounts/a%2Fb%2541%20c").body.decode()
