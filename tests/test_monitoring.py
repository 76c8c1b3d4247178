"""Metrics, health routes and logs, as Prometheus and an administrator read them."""

import json
import logging
import os
import subprocess
import sys

import pytest

from harness import eventually
from monitoring import failing, figure_comes, figures, get, logged
from tycoon.home import Home
from tycoon_cli.cluster import processes
from tycoon_core.service import logs

SERVICES = ("bank", "broker", "agent")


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


def test_a_crash_is_one_line_whose_message_a_failed_start_shows(tmp_path):
    (log := processes.log_path(Home(tmp_path), "bank")).parent.mkdir()
    program = (
        f"import pathlib, tycoon_core.service.logs as l; l.begin('bank', pathlib.Path({str(log)!r})); 1/0"
    )
    with open(log, "ab") as file:
        assert subprocess.run([sys.executable, "-c", program], stderr=file, check=False).returncode == 1
    assert json.loads(log.read_text())["exception"].startswith("Traceback")
    refusal = processes.failure_to_start(Home(tmp_path), "bank")
    assert refusal.detail == "The bank did not start: ZeroDivisionError: division by zero"
