"""The dashboard in a real browser, against a real cluster."""

import re
import signal
import subprocess

import pytest
from playwright.sync_api import expect

import browser
from harness import BUSY, TYCOON, eventually, running_cluster

pytestmark = pytest.mark.skipif(not browser.CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)
NAME = "=1+1<img src=x onerror=alert(1)>\x1b[31m\u202e"
SPELT = r"=1+1<img src=x onerror=alert(1)>\x1b[31m\u202e"


@pytest.fixture(scope="module")
def head():
    """On a second loopback address, so that a laptop must speak TLS to it."""
    with running_cluster("--cpus", "1", "--listen", "127.0.0.2") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


def is_fault(line):
    return line.type == "error" and "Failed to load" not in line.text


@pytest.fixture
def page(chromium, head):
    """It must throw nothing, break no policy, and put no token in any address."""
    page, faults, requests = chromium.new_page(viewport={"width": 1100, "height": 700}), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: is_fault(line) and faults.append(line.text))
    page.on("request", lambda request: requests.append((request.url, request.headers.get("referer", ""))))
    yield page
    origin = page.url.partition("/dashboard")[0]
    assert faults == []
    for url, referer in requests:
        assert url.startswith(origin)
        assert "token" not in url.partition("#")[0] + referer
    page.close()
    head.cancel_all()


def test_a_bid_by_keyboard_moves_a_real_share_and_the_chart_and_names_stay_text(head, page):
    alice, bob = head.user(income=0, balance=900), head.user()
    head.client().add_team("vision", members=[bob.account])
    printer = alice.submit(["printf", r"<b>bold</b>\033[1m\n10%%\r100%%\n"], name="printer")
    printer.wait()
    page.goto(browser.link(head, alice.account))
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#balance")).to_have_text("900")
    assert "token" not in page.url

    job = alice.submit(BUSY, name=NAME, bid=10)
    waiter = alice.submit(["true"], name="waiter", after=job)
    rival = bob.submit(BUSY, name=NAME, bid=30)
    chart = page.locator("#hosts-list canvas")
    page.get_by_role("link", name=f"{job.id} {SPELT}").press("Enter")
    expect(page.locator("#job-title")).to_be_focused()
    expect(page.locator("#job-title")).to_have_text(f"{job.id} {SPELT}")
    expect(page.locator("#hosts-list .legend")).to_contain_text(f"{bob.account} · {SPELT}")
    eventually(lambda: 0.2 < chart.evaluate(browser.OWN_PART) < 0.3, 60, 0.1)
    page.fill("#bid-rate", "90")
    expect(page.locator("#bid-preview")).to_contain_text("buys about 0.75 cores, and costs 90 credits/h")
    assert job.show().bid == 10
    page.keyboard.press("Enter")
    eventually(lambda: 0.7 < chart.evaluate(browser.OWN_PART) < 0.8, 60, 0.1)
    assert job.show().bid == 90
    eventually(lambda: job.show().paid_cores == pytest.approx(0.75, abs=0.02))
    expect(page.locator("#lasts")).to_have_text(re.compile(r"in \d"))
    page.get_by_role("button", name="low").press("Enter")
    eventually(lambda: job.show().urgency == "low")
    page.get_by_role("link", name="waiter").press("Enter")
    expect(page.locator("#why")).to_contain_text(f"It waits for job {job.id}")
    for each in (waiter, job, rival):
        each.cancel()

    expect(page.locator("#job-facts")).to_contain_text("cancelled")
    page.get_by_role("link", name="printer").press("Enter")
    expect(page.locator("#output")).to_have_text("<b>bold</b>\n100%\n")
    assert page.locator("main img, #output *").count() == 0
    page.locator("#hosts-list h3 a").press("Enter")
    expect(page.locator("#prices-note")).to_contain_text("The peak was")
    page.get_by_role("link", name="Teams").press("Enter")
    expect(page.locator("#teams-list")).to_contain_text(f"vision1{bob.account}")


def test_a_laptop_sees_the_broker_go_and_return_and_its_sign_in_expire(head, page):
    laptop = head.login("carol")
    command = [TYCOON, "dashboard", "--link"]
    with subprocess.Popen(command, env=laptop.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as relay:
        try:
            address = relay.stdout.readline().decode().strip()
            assert not address.startswith(head.service("broker")["url"])
            page.goto(address)
            expect(page.locator("#account")).to_have_text("carol")
            head.kill("broker")
            expect(page.locator("#trouble")).to_contain_text("The broker does not answer")
            head.revive()
            expect(page.locator("#connection")).to_have_text("Live")
            expect(page.locator("#trouble")).to_be_hidden()

            brief = browser.link(head, head.client().account, "--life", "0.001s").partition("#")[2]
            page.goto(f"{address.partition('#')[0]}#{brief}")
            expect(page.locator("#trouble")).to_contain_text("has expired. Run `tycoon dashboard`")
        finally:
            relay.send_signal(signal.SIGINT)
        assert b"Traceback" not in relay.stderr.read()
