"""Every route of every service, called by every kind of caller."""

import base64
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import impostor
from harness import eventually, running_cluster
from test_rest import SERVICES, Rest
from tycoon_core.messages import link
from tycoon_core.messages.settlement import Claim
from tycoon_core.routes import MSGPACK

NO_ONE, OWNER, ADMIN, HOST, BROKER = frozenset(), {"owner"}, {"admin"}, {"host"}, {"broker"}
MANAGERS = OWNER | ADMIN
PEOPLE = MANAGERS | {"other"}
ANYONE = PEOPLE | HOST | BROKER | {"nobody", "revoked"}
VOUCHER = "0" * 32
PRIVATE = (b"secret-argument", b"secret-folder", b"secret-output", b"secret-line")
NEVER_SHOWN = (b"secret-variable",)
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
    "Sec-WebSocket-Protocol": link.PROTOCOL,
}


class Row(NamedTuple):
    """`of` names what the path's parameter stands for. A body that is a function takes the scene."""

    service: str
    route: str
    allowed: set[str]
    of: str = ""
    body: object = None


TABLE = [
    *(Row(service, "GET /v1/health", ANYONE) for service in SERVICES),
    Row("broker", "POST /v1/jobs", PEOPLE, body={"command": ["true"], "bid": 0}),
    Row("broker", "GET /v1/jobs", PEOPLE),
    Row("broker", "GET /v1/jobs?everyone=true", PEOPLE),
    Row("broker", "GET /v1/jobs/{id}", PEOPLE, "job"),
    Row("broker", "GET /v1/jobs/{id}", PEOPLE, "array"),
    Row("broker", "GET /v1/jobs/{id}", PEOPLE, "unlaunched"),
    Row("broker", "PUT /v1/jobs/{id}/bid", OWNER, "job", {"bid": 7}),
    Row("broker", "GET /v1/jobs/{id}/tasks", MANAGERS, "array"),
    Row("broker", "POST /v1/jobs/{id}/rerun", OWNER, "array"),
    Row("broker", "POST /v1/jobs/{id}/cancel", MANAGERS, "waiting"),
    Row("broker", "GET /v1/jobs/{id}/why", MANAGERS, "job"),
    Row("broker", "GET /v1/jobs/{id}/outlook", MANAGERS, "job"),
    Row("broker", "GET /v1/jobs/{id}/preview", MANAGERS, "job"),
    Row("broker", "GET /v1/events?everyone=true", PEOPLE),
    Row("broker", "GET /v1/changes?everyone=true", PEOPLE),
    Row("broker", "GET /v1/overview", PEOPLE),
    Row("broker", "GET /v1/jobs/{id}/output", MANAGERS, "job"),
    Row("broker", "GET /v1/jobs/{id}/logs", MANAGERS, "job"),
    Row("broker", "PUT /v1/jobs/{id}/input", OWNER, "job", {"patience_s": 3600}),
    Row("broker", "GET /v1/jobs/{id}/upload", set(), "job"),
    Row("broker", "GET /v1/hosts", PEOPLE | HOST),
    Row("broker", "GET /v1/hosts/{name}", PEOPLE | HOST, "head"),
    Row("broker", "PATCH /v1/hosts/{name}", ADMIN, "head", {"labels": {"rack": "r1"}}),
    Row("broker", "GET /v1/hosts/{name}/prices", PEOPLE, "head"),
    Row("broker", "GET /v1/addresses", PEOPLE),
    Row("broker", "GET /v1/quote", PEOPLE),
    Row("broker", "POST /v1/quote", PEOPLE, body={}),
    Row("broker", "GET /v1/arrears/{name}", MANAGERS, "owner"),
    Row("broker", "GET /v1/scheduler", PEOPLE),
    Row("broker", "GET /v1/team-use", PEOPLE),
    Row("broker", "GET /v1/usage", PEOPLE),
    Row("broker", "GET /v1/usage?user={name}", MANAGERS, "owner"),
    Row("broker", "GET /v1/link", HOST),
    Row("host", "GET /v1/jobs/{id}", PEOPLE, "job"),
    Row("host", "PUT /v1/jobs/{id}/bid", OWNER, "job", {"bid": 8}),
    Row("host", "GET /v1/jobs/{id}/output", BROKER, "job"),
    Row("host", "PUT /v1/jobs/{id}/input", BROKER, "job", {"patience_s": 3600}),
    Row("host", "GET /v1/addresses", PEOPLE),
    Row("host", "GET /v1/hosts/{name}/prices", PEOPLE | BROKER, "head"),
    Row("host", "POST /v1/jobs/{id}/ended-logs", BROKER, "job", {"attempts": [[None, 1]]}),
    Row("host", "POST /v1/relink", BROKER, body={"heads": ""}),
    Row("bank", "GET /v1/accounts", ADMIN),
    Row("bank", "POST /v1/accounts", ADMIN, body={"name": "newcomer", "public_key": bytes(32)}),
    Row("bank", "GET /v1/accounts/{name}", MANAGERS, "owner"),
    Row("bank", "PATCH /v1/accounts/{name}", ADMIN, "owner", {"savings_cap": 1e6}),
    Row("bank", "GET /v1/accounts/{name}/statement", MANAGERS, "owner"),
    Row("bank", "POST /v1/transfers", PEOPLE, body=lambda scene: {"to": scene.spare, "credits": 1}),
    Row(
        "bank",
        "POST /v1/transfer-batches",
        PEOPLE,
        body=lambda scene: {"transfers": [{"to": scene.spare, "credits": 1}]},
    ),
    Row("bank", "DELETE /v1/accounts/{name}/key", ADMIN, "spare"),
    Row("bank", "POST /v1/accounts/{name}/close", ADMIN, "spare", {}),
    Row("bank", "GET /v1/audit", PEOPLE),
    Row("bank", "GET /v1/owners", PEOPLE),
    Row("bank", "PUT /v1/hosts/{name}/owner", ADMIN, "host", lambda scene: {"owner": scene.owner}),
    Row("bank", "GET /v1/policy", PEOPLE),
    Row("bank", "GET /v1/teams", PEOPLE),
    Row("bank", "GET /v1/teams/{name}", PEOPLE, "team"),
    Row("bank", "POST /v1/teams", ADMIN, body={"name": "another"}),
    Row("bank", "PATCH /v1/teams/{name}", ADMIN, "team", {"settings": {"weight": 2}}),
    Row("bank", "DELETE /v1/teams/{name}", ADMIN, "team"),
    Row("bank", "PUT /v1/policy", ADMIN, body={"policy": {"teams": [{"name": "only"}]}}),
    Row("bank", "POST /v1/invitations", ADMIN, body={"name": "guest", "admin": True}),
    Row("bank", "GET /v1/invitations", ADMIN),
    Row("bank", "DELETE /v1/invitations/{name}", ADMIN, "invited"),
    Row("bank", "POST /v1/redemptions", NO_ONE, body={"public_key": bytes(32)}),
    Row("bank", "GET /v1/directory", BROKER),
    Row(
        "bank",
        "POST /v1/vouchers",
        BROKER,
        body=lambda scene: {"id": VOUCHER, "account": scene.owner, "host": "host:liar", "amount_micros": 5},
    ),
    Row("bank", "POST /v1/claims", HOST, body=lambda scene: scene.claim),
    Row("bank", "DELETE /v1/hosts/{name}/key", ADMIN, "host"),
]
"""In an order in which all that are allowed succeed. The revoked key was an administrator's."""


@pytest.fixture(scope="module")
def scene():
    """Nothing in it changes by itself: its jobs bid nothing, and only the administrator has an income."""
    with running_cluster("--cpus", "1") as cluster, tempfile.TemporaryDirectory("secret-folder") as folder:
        admin, rest = cluster.client(), Rest(cluster)
        owner, other, spare = (cluster.user(income=0, balance=100) for _ in range(3))
        revoked, host = cluster.user(admin=True, income=0), impostor.new_host(cluster, "liar")
        secrets = {"env": {"KEY": "secret-variable"}, "cwd": folder, "bid": 0}
        job = owner.submit(
            ["sh", "-c", "echo secret-$0; exec sleep 600", "output", "secret-argument"],
            stdin="pipe",
            **secrets,
        )
        array = owner.submit(["false"], each_line=["secret-line"], **secrets)
        unlaunched = owner.submit(["/secret-argument/program"], **secrets)
        waiting = owner.submit(["true"], after=job, **secrets)
        assert (array.wait().state, unlaunched.wait().reason) == ("failed", "launch_failed")
        eventually(job.logs)
        admin.add_team("team")
        admin.invite("invited")
        admin.revoke(revoked.account)
        for service in ("broker", "host"):
            eventually(
                lambda service=service: b"been revoked" in rest(revoked, service, "GET /v1/addresses").body
            )
        callers = {"nobody": None, "revoked": revoked, "other": other, "owner": owner, "admin": admin}
        yield SimpleNamespace(
            callers=callers | {"host": host, "broker": impostor.the_broker(cluster)},
            rest=rest,
            job=job.id,
            array=array.id,
            unlaunched=unlaunched.id,
            waiting=waiting.id,
            owner=owner.account,
            spare=spare.account,
            team="team",
            invited="invited",
            head=admin.hosts()[0].name,
            host=host.name,
            claim=host.key.sign(Claim(VOUCHER, {job.id: 5}, True)),
        )


def call(scene, row, who):
    caller, value = scene.callers[who], getattr(scene, row.of, None)
    body = row.body(scene) if callable(row.body) else row.body
    if not isinstance(body, dict | None):
        body = {"payload": body.payload, "signature": body.signature}
    return scene.rest(
        caller and caller.token(scene.rest.audiences[row.service]),
        row.service,
        row.route.format(id=value, name=value),
        body,
        MSGPACK,
        UPGRADE if row.route == "GET /v1/link" else {"Accept": MSGPACK},
    )


def everything(scene):
    """What a call could change. Every change at the bank but an invitation is an entry in its journal."""
    admin = scene.callers["admin"]
    return (
        admin.audit().entries,
        admin.invitations(),
        admin.policy(),
        [(job.id, job.state, job.bid, job.ended_at) for job in admin.jobs(everyone=True)],
        [(host.name, host.state, host.labels) for host in admin.hosts()],
        scene.rest(admin, "host", f"GET /v1/jobs/{scene.job}").json["bid"],
    )


def test_every_route_has_a_row(scene):
    served = set()
    for service in SERVICES:
        document = scene.rest(None, service, "GET /openapi.json").json
        served |= {
            (service, f"{method.upper()} {path}")
            for path, each in document["paths"].items()
            for method in each
        }
        served |= {(service, f"GET {path}") for path in document["x-websockets"]}
    assert served == {(row.service, row.route.partition("?")[0]) for row in TABLE}


def test_only_those_in_its_row_may_call_a_route_and_the_others_change_and_learn_nothing(scene):
    before = everything(scene)
    for row in TABLE:
        for who in sorted(ANYONE - row.allowed):
            # A host holds no other host's key, and only an invitation's secret is a token for a redemption.
            is_unknown = who in ("nobody", "revoked") or who == row.service == "host" or row.allowed is NO_ONE
            reply = call(scene, row, who)
            assert reply.refusal[0] == (401 if is_unknown else 403), (who, row)
            assert not [word for word in PRIVATE + NEVER_SHOWN if word in reply.body], (who, row)
    assert everything(scene) == before

    seen = set()
    for row in TABLE:
        for who in sorted(row.allowed):
            reply = call(scene, row, who)
            assert reply.status == (101 if row.route == "GET /v1/link" else 200), (who, row, reply.body)
            shown = {word for word in PRIVATE + NEVER_SHOWN if word in reply.body}
            assert not shown or who in MANAGERS | BROKER, (who, row)
            seen |= shown
    assert seen == set(PRIVATE)
    assert not any(map(lambda old, new: old == new, before, everything(scene)))
