"""The event stream, as curl and the library see it, and what the dashboard's token may do."""

import asyncio
import contextlib
import http.client
import json
import stat
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import tycoon
from test_rest import Rest
from tycoon_broker import dashboard

SLEEP = ["sleep", "600"]


@pytest.fixture
def rest(cluster):
    return Rest(cluster)


def messages(lines):
    """Each as a map of its fields."""
    fields = {}
    for line in lines:
        if line := line.decode().rstrip("\n"):
            fields.update([line.split(": ", 1)])
        else:
            yield fields
            fields = {}


@contextlib.contextmanager
def stream(rest, client, query):
    address = rest.addresses.urls["broker"].removeprefix("http://")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(
            "GET", f"/v1/events?{query}", headers={"Authorization": f"Bearer {client.token()}"}
        )
        reply = connection.getresponse()
        assert reply.headers["Content-Type"].startswith("text/event-stream")
        yield ((each["event"], json.loads(each["data"])) for each in messages(reply) if "event" in each)


def test_the_stream_follows_jobs_hides_what_is_private_and_ends_with_its_key(cluster, rest):
    alice, bob = cluster.user(), cluster.user()
    with stream(rest, bob, "follow=true&everyone=true") as events:
        assert [next(events)[0] for _ in range(2)] == ["reset", "host"]
        job = alice.submit(SLEEP, name="a\nevent: reset\n\n", bid=5)
        told = next(data["job"] for kind, data in events if kind == "job" and data["job"]["id"] == job.id)
        assert (told["name"], told["command"], told["cwd"]) == ("a\nevent: reset\n\n", None, None)
        job.set_bid(7)
        assert next(data for kind, data in events if kind == "job" and data["job"]["bid"] == 7)
        job.cancel()
        assert next(data for kind, data in events if kind == "job" and data["job"]["state"] == "cancelled")
        cluster.client().revoke(bob.account)
        alice.submit(SLEEP)
        kind, problem = list(events)[-1]
        assert (kind, problem["code"]) == ("refusal", "revoked")


def test_a_stream_resumes_from_its_last_id(cluster, rest):
    alice = cluster.user()

    def read(**headers):
        reply = rest(alice, "broker", "GET /v1/events?hosts=false", headers=headers)
        return list(messages(reply.body.splitlines(keepends=True)))

    last_id = read()[-1]["id"]
    cluster.client().submit(["true"])
    job = alice.submit(["true"])
    job.wait()
    told, _ = read(**{"Last-Event-ID": last_id})
    assert json.loads(told["data"])["job"]["state"] == "succeeded"
    assert read(**{"Last-Event-ID": "0" * 16 + ".1.1"})[0]["event"] == "reset"
    assert rest(alice, "broker", "GET /v1/events", headers={"Last-Event-ID": "x"}).refusal[0] == 400


def test_the_library_gives_the_present_and_then_changes(cluster):
    alice = cluster.user()
    job = alice.submit(SLEEP, bid=5)
    job.wait(until="started")

    async def present():
        async with tycoon.AsyncClient(home=cluster.home, account=alice.account) as client:
            return {event.kind: event async for event in client.events(follow=False)}

    told = asyncio.run(present())
    assert [(each.job, each.owner) for each in told["host"].holders] == [(job.id, alice.account)]
    assert told["job"].job.command == SLEEP
    events = alice.events(hosts=False)
    assert [next(events).kind for _ in range(2)] == ["reset", "job"]
    job.cancel()
    assert next(event.job for event in events if event.job.finished).state == "cancelled"


def test_the_browser_gets_a_private_file_with_a_token_that_can_run_nothing(cluster, rest, tmp_path):
    alice = cluster.user()
    (fake := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/words\n')
    fake.chmod(0o755)
    done = cluster.cli("--as", alice.account, "dashboard", env={"BROWSER": str(fake)})
    words = (tmp_path / "words").read_text().strip()
    file = Path(unquote(urlsplit(words).path))
    token = file.read_text().partition("#token=")[2].partition('"')[0]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert token not in words + (done.stdout + done.stderr).decode()

    assert rest(token, "broker", "GET /v1/overview").json["account"] == alice.account
    allowed = {f"{route.method} {route.path}" for route in dashboard.ROUTES} | {"GET /v1/health"}
    assert {line for line in allowed if not line.startswith("GET")} == {"PUT /v1/jobs/{id}/bid"}
    for path, methods in rest(None, "broker", "GET /openapi.json").json["paths"].items():
        for line in {f"{method.upper()} {path}" for method in methods} - allowed:
            if methods[line.split()[0].lower()].get("security") != []:
                assert rest(token, "broker", line.format(id=1, name="x")).refusal == (401, "wrong_audience")
    assert rest(token, "bank", "GET /v1/teams").refusal == (401, "wrong_audience")
    assert rest(alice.token("bank"), "broker", "GET /v1/overview").refusal == (401, "wrong_audience")
    assert not any(token in log.read_text() for log in cluster.home.glob("run/*.log"))
