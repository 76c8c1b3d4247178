"""Schemathesis on the OpenAPI documents of a running cluster."""

import base64
import secrets
import time
from collections import Counter
from functools import partial

import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

import impostor
from fuzz.damage import FAULTS, run, with_faults
from test_rest import SERVICES, Rest
from tycoon_core.routes import MSGPACK

CHECKS = [status_code_conformance, content_type_conformance, response_schema_conformance]
NO_UNIX_USER = "tycoon-no-such-user"
schemathesis.serializer(MSGPACK)(lambda context, encoded: encoded)


def _operations(rest, service):
    document = rest(None, service, "GET /openapi.json").json
    for methods in document["paths"].values():
        for operation in methods.values():  # Or it would generate each body twice.
            operation.get("requestBody", {}).get("content", {}).pop(MSGPACK, None)
    del document["security"]  # Or many calls would only lack their token.
    schema = schemathesis.openapi.from_dict(document)
    return [each.ok() for each in schema.get_all_operations()]


def _sound_bodies(account, job_id):
    """Few generated bodies would pass the checks that a schema cannot state, so some are laid over these."""
    key = base64.b64encode(bytes(32)).decode()
    team = {
        "name": "team.sub",
        "weight": 2.0,
        "members": {account: 1.0},
        "min": {"cpus": 0.5},
        "max_running": 2,
    }
    size = {"cpus": 0.5, "time_s": 60.0, "bid": 1.0, "mem_bytes": 1 << 20, "prefer": "rack=r1", "nodes": 1}
    return {
        "POST /v1/jobs": {"command": ["true"], "after": [job_id], "budget": 5.0, "array": "1-3", **size},
        "PUT /v1/jobs/{id}/bid": {"bid": 1.0},
        "PATCH /v1/hosts/{name}": {"labels": {"rack": "r1"}},
        "POST /v1/quote": {"deadline": time.time() + 1e5, **size},
        "POST /v1/accounts": {"name": "new", "public_key": key, "income": 1.0, "balance": 2.0},
        "PATCH /v1/accounts/{name}": {"income": 1.0, "savings_cap": 9.0},
        "POST /v1/transfers": {"to": account, "credits": 0.01, "memo": "x"},
        "POST /v1/transfer-batches": {"transfers": [{"to": account, "credits": 0.01, "memo": "x"}]},
        "POST /v1/vouchers": {"id": "0" * 32, "account": account, "host": "host:spare", "amount_micros": 1},
        "POST /v1/invitations": {"name": "guest", "life_s": 60.0, "income": 1.0, "balance": 2.0},
        "PUT /v1/policy": {"policy": {"income": 9.0, "teams": [team]}, "revision": 1, "force": True},
        "POST /v1/teams": team,
        "PATCH /v1/teams/{name}": {
            "settings": {"weight": 2.0, "max": {"cpus": 4.0}},
            "weights": {account: 2.0},
        },
    }


def probe(cluster, examples, seed_number=1):
    """Raises at a server's error, or a reply that is not as documented. Returns the count of each status.

    The caller's Unix user does not exist, and its name cannot be guessed, so no generated command ever runs.
    """
    rest, admin, statuses = Rest(cluster), cluster.client(), Counter()
    admin.add_account(name := secrets.token_hex(8), admin=True, unix_user=NO_UNIX_USER)
    caller, spare = cluster.client(name), cluster.user(unix_user=NO_UNIX_USER)
    host, broker = impostor.new_host(cluster, "spare"), impostor.the_broker(cluster)
    running = admin.submit(["sh", "-c", "echo hello; exec sleep 3600"], bid=0)
    running.wait(until="started")
    jobs = [caller.submit(["true"], after=running).id, caller.submit(["true"], array="1-3").id]
    admin.add_team("team")
    known = {"jobs": jobs, "hosts": [admin.hosts()[0].name, host.name], "teams": ["team"]}
    callers = {"/v1/claims": host, "/v1/vouchers": broker, "/v1/directory": broker}
    sound = _sound_bodies(spare.account, running.id)

    def send(service, example):
        case, choice, faults = example
        names = known.get(case.path.split("/")[2], [spare.account])
        for parameter in case.path_parameters or () if choice % 8 else ():
            names = [running.id, *names] if parameter == "id" and case.method == "GET" else names
            case.path_parameters[parameter] = names[choice % len(names)]
        if choice >= 16 and case.query:
            case.query = _one_of(case.query, choice)
        if choice >= 16 and (body := sound.get(f"{case.method} {case.path}")):
            if faults or not isinstance(case.body, dict):
                case.body, case.media_type = with_faults(body, faults), MSGPACK
            else:
                case.body = body | _one_of(case.body, choice)
        for waiting in {"wait_s", "follow"} & set(case.query or ()):
            if waiting == "follow" or _is_a_long_wait(case.query[waiting]):
                del case.query[waiting]
        token = callers.get(case.path, caller).token(audience := rest.audiences[service])
        reply = case.call(rest.addresses.urls[audience], headers={"Authorization": f"Bearer {token}"})
        statuses[reply.status_code] += 1
        # An earlier call may have drained the host.
        assert reply.status_code < 500 or reply.json()["code"] == "no_host", case.as_curl_command()
        case.validate_response(reply, checks=CHECKS)

    for service in SERVICES:
        # What removes something comes last, so that the others find it.
        for operation in sorted(_operations(rest, service), key=_removes):
            cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)
            inputs = st.tuples(cases, st.integers(0, 47).map(lambda number: 47 - number), FAULTS)
            run(partial(send, service), inputs, examples, seed_number)
    return statuses


def _removes(operation):
    return operation.method.upper() == "DELETE" or operation.path.endswith(("cancel", "close", "policy"))


def _one_of(fields, choice):
    return dict(list(fields.items())[choice % max(1, len(fields)) :][:1])


def _is_a_long_wait(value):
    try:
        return 0.01 < float(value[0] if isinstance(value, list) and value else value) <= 60
    except (TypeError, ValueError, OverflowError):
        return False
