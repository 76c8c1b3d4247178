"""Every route, as curl would call it: on a new connection, with the reply in JSON.

The hosts' WebSocket is timed in `services`, as they come back.
"""

import re
from functools import partial
from typing import NamedTuple

import msgspec

from test_rest import Rest
from tycoon_core import routes
from tycoon_core.signing import Key
from width.timing import timed


class Row(NamedTuple):
    """`body` takes the scene. `caller` names one of its attributes, as the fields of `line` do."""

    service: str
    line: str
    body: object = None
    caller: str = "market"


_KEEP_INPUT = {"patience_s": 3600}
ROWS = [
    *(
        Row(service, f"GET {path}")
        for service in ("broker", "bank", "host")
        for path in ("/v1/health", "/livez", "/readyz", "/metrics", "/openapi.json")
    ),
    Row("broker", "GET /dashboard"),
    Row("broker", "POST /v1/jobs", lambda _: {"command": ["true"], "require": "kind", "bid": 100}),
    Row("broker", "GET /v1/jobs"),
    Row("broker", "GET /v1/jobs?limit=1"),
    Row("broker", "GET /v1/jobs/{job}"),
    Row("broker", "GET /v1/jobs/{ended}"),
    Row("broker", "PUT /v1/jobs/{job}/bid", lambda _: {"bid": 3}),
    Row("broker", "POST /v1/jobs/{new_job}/cancel"),
    Row("broker", "POST /v1/jobs/{new_failed_array}/rerun"),
    Row("broker", "GET /v1/jobs/{array}/tasks"),
    Row("broker", "GET /v1/jobs/{waiting}/why"),
    Row("broker", "GET /v1/jobs/{waiting}/outlook"),
    Row("broker", "GET /v1/jobs/{waiting}/preview"),
    Row("broker", "GET /v1/jobs/{job}/output"),
    Row("broker", "GET /v1/jobs/{job}/logs"),
    Row("broker", "PUT /v1/jobs/{job}/input", lambda _: _KEEP_INPUT),
    Row("broker", "GET /v1/jobs/{job}/upload", caller="agent"),
    Row("broker", "GET /v1/events"),
    Row("broker", "GET /v1/changes"),
    Row("broker", "GET /v1/overview"),
    Row("broker", "GET /v1/hosts"),
    Row("broker", "GET /v1/hosts/{head}"),
    Row("broker", "PATCH /v1/hosts/node0", lambda scene: {"labels": {"shelf": scene.new_name}}),
    Row("broker", "GET /v1/hosts/{head}/prices"),
    Row("broker", "GET /v1/addresses"),
    Row("broker", "GET /v1/arrears/{account}"),
    Row("broker", "GET /v1/scheduler"),
    Row("broker", "GET /v1/team-use"),
    Row("broker", "GET /v1/usage"),
    Row("broker", "GET /v1/quote"),
    Row("broker", "POST /v1/quote", lambda _: {"array": "1-10000"}),
    Row("host", "GET /v1/jobs/{job}"),
    Row("host", "PUT /v1/jobs/{job}/bid", lambda _: {"bid": 4}),
    Row("host", "GET /v1/jobs/{job}/output", caller="broker"),
    Row("host", "PUT /v1/jobs/{job}/input", lambda _: _KEEP_INPUT, "broker"),
    Row("host", "GET /v1/addresses"),
    Row("host", "GET /v1/hosts/{head}/prices"),
    Row("host", "POST /v1/jobs/{job}/ended-logs", lambda _: {"attempts": [[None, 1]]}, "broker"),
    Row("host", "POST /v1/relink", lambda _: {"heads": ""}, "broker"),
    Row("bank", "GET /v1/accounts"),
    Row("bank", "POST /v1/accounts", lambda scene: {"name": scene.new_name, **_new_key()}),
    Row("bank", "GET /v1/accounts/{account}"),
    Row("bank", "PATCH /v1/accounts/{other}", lambda _: {"income": 100}),
    Row("bank", "POST /v1/accounts/{new_account}/close", lambda _: {}),
    Row("bank", "DELETE /v1/accounts/{new_account}/key"),
    Row("bank", "GET /v1/accounts/{account}/statement"),
    Row("bank", "POST /v1/transfers", lambda scene: {"to": scene.other, "credits": 0.01}),
    Row(
        "bank",
        "POST /v1/transfer-batches",
        lambda scene: {"transfers": [{"to": scene.other, "credits": 0.01}] * 100},
    ),
    Row("bank", "GET /v1/audit"),
    Row("bank", "GET /v1/owners"),
    Row("bank", "PUT /v1/hosts/node1/owner", lambda scene: {"owner": scene.other}),
    Row("bank", "DELETE /v1/hosts/{new_host}/key"),
    Row("bank", "GET /v1/policy"),
    Row("bank", "PUT /v1/policy", lambda scene: {"policy": scene.market.policy().policy}),
    Row("bank", "GET /v1/teams"),
    Row("bank", "POST /v1/teams", lambda scene: {"name": scene.new_name}),
    Row("bank", "GET /v1/teams/{team}"),
    Row("bank", "PATCH /v1/teams/{new_team}", lambda _: {"settings": {"weight": 2}}),
    Row("bank", "DELETE /v1/teams/{new_team}"),
    Row("bank", "POST /v1/invitations", lambda scene: {"name": scene.new_name}),
    Row("bank", "GET /v1/invitations"),
    Row("bank", "DELETE /v1/invitations/{new_invitation}"),
    Row("bank", "POST /v1/redemptions", lambda _: _new_key(), "new_secret"),
    Row("bank", "GET /v1/directory", caller="broker"),
    Row("bank", "POST /v1/vouchers", lambda scene: scene.new_voucher_request, "broker"),
    Row("bank", "POST /v1/claims", lambda scene: scene.new_claim, "agent"),
]


def _new_key():
    return {"public_key": Key.generate().public}


def missing():
    lines = [row.line.partition("?")[0] for row in ROWS]
    known = [f"{each.method} {each.path}" for each in vars(routes).values() if isinstance(each, routes.Route)]
    patterns = {name: re.compile(re.sub(r"\{\w+\}", "[^/]+", name)) for name in known}
    return [name for name, pattern in patterns.items() if not any(map(pattern.fullmatch, lines))]


def cases(scene):
    rest = Rest(scene.cluster)

    def call(*request):
        reply = rest(*request)
        assert reply.status == 200, (request, reply.body)

    def once(row):
        caller = scene[row.caller]
        token = caller if isinstance(caller, str) else caller.token(rest.audiences[row.service])
        body = row.body and msgspec.json.encode(row.body(scene))
        return timed(call, token, row.service, row.line.format_map(scene), body)

    return ((f"{row.service}: {row.line}", partial(once, row)) for row in ROWS)
