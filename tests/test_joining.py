"""Hosts and people enter a cluster by invitation, over TLS, and can be put out again."""

import asyncio
import json
import shutil
import subprocess
import time

import msgspec
import pytest

import tycoon
from harness import eventually, is_alive, running_cluster
from tycoon.home import Home
from tycoon.session import Session
from tycoon.transport import Transport
from tycoon_cli.cluster import settings
from tycoon_core import routes, tickets
from tycoon_core.signing import Key

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture(scope="module")
def head():
    """On a second loopback address, so that nothing listens on a real interface."""
    with running_cluster("--cpus", "1", "--listen", "127.0.0.2") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def node(head):
    return head.join("node", "--cpus", "1", "--label", "rack=7")


def refusal(home, *words, **options):
    done = home.cli(*words, check=False, **options)
    assert done.returncode == 1
    return done.stderr.decode()


def host_named(cluster, name):
    return next(host for host in cluster.client().hosts() if host.name == name)


def job_on(head, client, name):
    """A running job there. Only that host is up when it is submitted."""
    head.kill("agent")
    eventually(lambda: [host.name for host in client.hosts() if host.state != "down"] == [name])
    job = client.submit(["sh", "-c", "echo started; exec sleep 600"], bid=60)
    assert job.wait(10, until="started").host == name
    head.cli("up")
    return job


def curl(head, *words):
    argv = ["curl", "-sS", "--noproxy", "*", "--cacert", head.home / "ca.pem", *words]
    return subprocess.run(argv, capture_output=True, check=False)


def test_laptop_follows_and_bids_on_a_job_at_a_joined_host(head, node):
    laptop = head.login("ada", "--income", "7", "--balance", "500")
    client = laptop.client()
    assert (client.account, client.balance().income) == ("ada", 7)
    assert host_named(head, "node").labels["rack"] == "7"
    job = job_on(head, client, "node")
    assert eventually(job.logs) == "started\n"

    async def bid():
        async with tycoon.AsyncClient(home=laptop.home) as market:
            return (await market.set_bid(job.id, 9)).bid

    assert asyncio.run(bid()) == 9
    assert "1 on node" in refusal(node, "down")

    head.cli("down")
    assert is_alive(pid_at_host(laptop, node, job))
    assert f"still running: {job.id}" in refusal(node, "down")
    assert b"keep trying" in node.cli("up", "--label", "rack=8").stderr
    head.cli("up")
    eventually(lambda: host_named(head, "node").labels["rack"] == "8")
    assert job.cancel().state == "cancelled"


def pid_at_host(laptop, node, job):
    session = laptop.client()._operations.session
    session.urls["host:node"] = node.service("agent")["url"]
    transport = Transport()
    try:
        return transport.run(session.call("host:node", routes.JOB, id=job.id)).pid
    finally:
        transport.close()


@pytest.mark.parametrize("role", ["broker", "bank", "host:other", "host:NODE"])
def test_joined_host_cannot_pass_for_another_service(head, node, role):
    url, addresses = node.service("agent")["url"], Home(head.home).addresses()
    session = Session(addresses.cluster, "", Key.generate(), {"host:node": url, role: url}, addresses.ca)
    transport = Transport()
    assert transport.run(session.call("host:node", routes.HEALTH)).service == "host:node"
    with pytest.raises(tycoon.Unavailable, match="certificate verify failed"):
        transport.run(session.call(role, routes.HEALTH))
    transport.close()


@needs_curl
def test_curl_trusts_the_head_by_address_and_a_host_only_by_role(head, node):
    broker, token = head.service("broker")["url"], head.client().token()
    assert broker.startswith("https://127.0.0.2:")
    assert b'"node"' in curl(head, "-H", f"Authorization: Bearer {token}", f"{broker}/v1/hosts").stdout
    document = json.loads(curl(head, head.service("bank")["url"] + "/openapi.json").stdout)
    assert {"/v1/invitations", "/v1/redemptions", "/v1/hosts/{name}/key"} <= document["paths"].keys()

    agent = node.service("agent")["url"].removeprefix("https://")
    assert curl(head, "--connect-to", f"::{agent}", f"{broker}/v1/health").returncode == 60
    assert (
        curl(head, "--connect-to", f"::{agent}", "https://node.host.tycoon.invalid/v1/health").returncode == 0
    )


def test_joined_home_has_only_an_agent_and_takes_a_login(head, node):
    assert [service["name"] for service in node.json("status")["services"]] == ["agent"]
    checks = {check["name"]: check["status"] for check in node.json("doctor")["checks"]}
    assert {checks[name] for name in ("broker", "bank", "agent", "link", "network")} == {"ok"}
    assert "tycoon login" in refusal(node, "jobs")
    assert "for its head" in refusal(node, "up", "--host-timeout", "5m")
    assert "must listen" in refusal(node, "up", "--no-listen")

    node.cli("login", head.invite("grace"))
    node.cli("up", "--dedicated", "vision", "--allow", "ada,grace")
    assert settings.load(Home(node.home)).allowed == ["ada", "grace"]
    node.cli("up", "--no-dedicated")
    assert node.json("balance")["name"] == "grace"


def test_name_clash_and_bad_options_use_no_invitation_up(head, node):
    token, home = head.client().invite_host().token, head.guest()
    assert "node is in the cluster already" in refusal(home, "join", token, "--name", "node")
    assert "needs both" in refusal(home, "join", token, "--name", "spare", "--dedicated", "vision")
    assert "`tycoon join`" in refusal(home, "login", token)
    assert "head" in refusal(head, "join", token)
    assert head.client().invitations()[-1].state == "open"


def test_mangled_token_works_once_and_can_be_repeated_by_its_user(head):
    done = head.cli("invite", "linus")
    token, laptop = done.stdout.decode().removesuffix("\n"), head.guest()
    assert f"tycoon login {token}\n" in done.stderr.decode()
    assert "cut short" in refusal(laptop, "login", token[:-9])
    laptop.cli("login", "-", input=f'"{token[:50]}\r\n  {token[50:]}"\n'.encode())

    shutil.rmtree(laptop.home / "identities")  # As if the reply had been lost.
    laptop.cli("login", token[:30], token[30:])
    assert laptop.client().balance().name == "linus"
    assert "already been used" in refusal(head.guest(), "login", token)

    stored = b"".join(path.read_bytes() for path in head.home.rglob("*") if path.is_file())
    secret, key = tickets.from_text(token).secret, Home(laptop.home).identity("linus").secret_key
    assert not any(each in stored for each in (secret, secret.hex().encode(), token.encode(), key))


def test_expired_withdrawn_and_mispinned_invitations_are_refused(head):
    admin, laptop = head.client(), head.guest()
    brief, withdrawn = admin.invite("late", life=0.001), admin.invite("unwanted")
    eventually(lambda: time.time() > brief.expires_at)
    assert "expired" in refusal(laptop, "login", brief.token)

    mispinned = msgspec.structs.replace(tickets.from_text(withdrawn.token), ca_pin=bytes(32))
    assert "secret was not sent" in refusal(laptop, "login", tickets.to_text(mispinned))
    assert b"withdrawn" in head.cli("invite", "--withdraw", withdrawn.id).stdout
    assert "withdrawn" in refusal(laptop, "login", withdrawn.token)
    states = {each["name"]: each["state"] for each in head.json("invite", "--list")}
    assert (states["late"], states["unwanted"]) == ("expired", "withdrawn")


def test_revoked_account_keeps_its_money_and_returns_by_invitation(head):
    admin, old = head.client(), head.login("ken", "--income", "0", "--balance", "42", "--admin").client()
    back_door = old.invite("accomplice", admin=True)
    assert admin.revoke("ken").withdrawn == [back_door.id]

    def code(call):
        try:
            call()
        except tycoon.Unauthenticated as error:
            return error.code

    assert code(old.balance) == eventually(lambda: code(old.jobs)) == "revoked"
    assert b"(revoked)" in head.cli("account", "list").stdout
    new = head.login("ken", "--no-admin").client()
    assert (new.jobs(), new.balance().balance, code(old.balance)) == ([], 42, "bad_signature")
    for attempt in (new.invitations, new.invite_host, lambda: new.revoke("ken")):
        with pytest.raises(tycoon.Forbidden):
            attempt()


def test_founders_keep_their_keys(head):
    admin = head.client()
    for attempt, name in [
        (admin.revoke, admin.account),
        (admin.invite, admin.account),
        (admin.revoke_host, settings.load(Home(head.home)).host),
    ]:
        with pytest.raises(tycoon.Conflict, match="keeps its key"):
            attempt(name)


def test_export_carries_the_public_addresses_and_the_ca(head):
    name, laptop = head.user().account, head.guest()
    exported = head.cli("account", "export", name).stdout
    assert json.loads(exported)["format"] == "tycoon.account.v2"
    laptop.cli("account", "import", input=exported)
    assert all(url.startswith("https://") for url in Home(laptop.home).addresses().urls.values())
    assert laptop.client().balance().name == name


def test_cluster_on_loopback_admits_this_machine_then_listens_and_stops_again():
    with running_cluster("--cpus", "1") as head:
        stamps = [
            json.loads((head.home / name).read_text())["format"] for name in ("local.json", "cluster.json")
        ]
        assert stamps == ["tycoon.local.v1", "tycoon.cluster.v1"]
        early, admin = head.login("early", "--income", "0", "--balance", "100").client(), head.client()
        node, token = head.join("node", "--cpus", "1"), admin.invite("patient").token
        job = job_on(head, early, "node")

        head.cli("up", "--listen", "127.0.0.1", "--advertise", "localhost", "--host-timeout", "10m")
        assert head.service("broker")["url"].startswith("https://localhost:")
        assert eventually(lambda: host_named(head, "node").state == "up")
        assert job.logs() == "started\n"
        head.guest().cli("login", token)
        late = head.login("late").client()

        assert "cannot work here" in refusal(head, "up", "--driver", unusable_driver(head), "--no-listen")
        assert late.jobs() == []
        head.cli("up", "--no-listen")
        with pytest.raises(tycoon.Unavailable):
            late.jobs()

        eventually(lambda: early.balance().held)
        assert admin.revoke_host("node").returned > 0
        assert (early.balance().held, admin.audit().problems) == (0, [])
        assert "revoked" in refusal(node, "up", "--label", "a=b")
        node.cli("join", head.invite("--host", "node"))
        assert host_named(head, "node").state == "up"


def unusable_driver(cluster):
    """A kernel gives the cpu controller to one version of cgroups only."""
    return "cgroup-v1" if cluster.client().hosts()[0].driver == "cgroup-v2" else "cgroup-v2"


def test_refused_agent_says_why_once(head):
    doomed = head.join("Doomed.lab", "--cpus", "1")
    head.cli("revoke", "--host", "Doomed.lab")
    log = doomed.home / "run/agent.log"
    eventually(lambda: "has been revoked" in log.read_text())
    assert b"revoked" in doomed.cli("doctor", check=False).stdout
    doomed.cli("down")
    assert log.read_text().count("has been revoked") == 1


def test_commands_on_loopback_load_no_tls(cluster):
    report = cluster.cli("balance", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.decode()
    assert not {line.rpartition("|")[2].strip() for line in report.splitlines()} & {
        "ssl",
        "cryptography.x509",
    }
