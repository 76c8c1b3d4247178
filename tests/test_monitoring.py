"""Metrics, health routes and logs, as Prometheus and an administrator read them."""

import json
import logging
import os
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import eventually
from tycoon.home import Home
from tycoon_cli.cluster import processes, settings
from tycoon_core.service import logs

SERVICES = ("bank", "broker", "agent")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(cluster, service, path):
    """Without a key."""
    try:
        reply = _direct.open(settings.require(Home(cluster.home)).url(service) + path, timeout=30)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode()


def figures(cluster, service):
    families = text_string_to_metric_families(get(cluster, service, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def figure_comes(cluster, service, value, *key):
    eventually(lambda: figures(cluster, service).get(key) == value, every_s=0.25)


def failing(cluster, service):
    status, body = get(cluster, service, "/readyz")
    failed = {name for name, passed in json.loads(body)["checks"].items() if not passed}
    assert (status, json.loads(body)["ready"]) == ((503, False) if failed else (200, True))
    return failed


def logged(cluster, service, **wanted):
    lines = map(json.loads, processes.log_path(Home(cluster.home), service).read_text().split("\n")[:-1])
    return [line for line in lines if wanted.items() <= line.items()]


def test_figures_follow_the_market_and_name_nobody(cluster):
    user = cluster.user()
    running = user.submit(["sleep", "600"], name="private-name")
    user.submit(["true"], array="1-7", after=[running.id])
    running.wait(until="started")
    assert get(cluster, "broker", "/v1/jobs/4040404")[0] == 401
    assert get(cluster, "broker", "/4040404")[0] == 404
    figure_comes(cluster, "broker", 7, "tycoon_tasks", "pending")
    figure_comes(cluster, "broker", 1, "tycoon_jobs", "running")
    figure_comes(cluster, "agent", 1, "tycoon_host_tasks", "running")
    eventually(lambda: ("tycoon_requests_total", "other", "404") in figures(cluster, "broker"), every_s=0.25)
    broker, bank = figures(cluster, "broker"), figures(cluster, "bank")
    assert (broker["tycoon_jobs", "pending"], broker["tycoon_hosts", "up"]) == (1, 1)
    assert broker["tycoon_requests_total", "GET /v1/jobs/{id}", "401"] >= 1
    assert broker["tycoon_request_seconds_count", "POST /v1/jobs"] >= 2
    assert broker[("tycoon_store_sync_seconds_count",)] >= 2
    books = sum(bank["tycoon_credits", book] for book in ("accounts", "held", "treasury"))
    assert books == pytest.approx(bank[("tycoon_issued_credits",)]) != 0
    for service in SERVICES:
        page = get(cluster, service, "/metrics")[1]
        assert not any(text in page for text in (user.account, "private-name", "/4040404"))
        assert failing(cluster, service) == set()


def test_the_log_says_who_did_what_in_two_lines_a_job_and_holds_no_secret(cluster, market):
    user = cluster.user(income=7)
    invitation = market.invite("logged-guest")
    market.withdraw_invitation(invitation.id)
    job = user.submit(["/no/secret-program"], env={"KEY": "secret-value"}, array="1-5", name='"\n\x1b[2J')
    job.wait()
    submitted, ended = eventually(lambda: len(lines := logged(cluster, "broker", job=job.id)) > 1 and lines)
    assert (submitted["event"], submitted["tasks"], submitted["name"]) == ("job_submitted", 5, '"\n\x1b[2J')
    assert (ended["event"], ended["state"], ended["owner"]) == ("job_ended", "failed", user.account)
    assert logged(cluster, "bank", event="account_opened", by=market.account, name=user.account, income=7)
    assert logged(cluster, "bank", event="invitation_made", name="logged-guest")
    for service in SERVICES:
        assert all(
            list(line)[:5] == ["time", "level", "service", "event", "message"]
            for line in logged(cluster, service)
        )
        text = processes.log_path(Home(cluster.home), service).read_text()
        assert not any(secret in text for secret in ("secret-", invitation.token, "\x1b"))


def test_readiness_names_what_is_missing_while_the_process_lives_on(own_cluster):
    own_cluster.kill("bank")
    eventually(lambda: failing(own_cluster, "broker") == {"bank"})
    own_cluster.kill("redis")
    eventually(lambda: failing(own_cluster, "broker") == {"bank", "redis"})
    assert get(own_cluster, "broker", "/livez")[0] == 200
    own_cluster.kill("broker")
    eventually(lambda: failing(own_cluster, "agent") == {"broker"})
    own_cluster.revive()
    eventually(lambda: not any(failing(own_cluster, service) for service in SERVICES))
    assert len(logged(own_cluster, "broker", event="host_up")) == 2


def test_a_log_stays_bounded_and_keeps_its_latest_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 100_000)
    with open(path := tmp_path / "bank.log", "ab") as file:
        handler = logs.Lines("bank", file.fileno(), path)
        for number in range(1000):
            handler.emit(logging.makeLogRecord({"msg": f"{number:01000}", "levelname": "INFO"}))
    assert sorted(os.listdir(tmp_path)) == ["bank.log", "bank.log.1"]
    text = (tmp_path / "bank.log.1").read_text() + path.read_text()
    numbers = [int(json.loads(line)["message"]) for line in text.splitlines()]
    assert 100_000 < len(text) < 340_000
    assert numbers == list(range(numbers[0], 1000))
