"""The parsers of what programs send and store."""

import contextlib
import io
import json

import httptools
import msgspec

from fuzz.targets import NOW, ROOT, saved, target, typed
from tycoon.home import Addresses, Identity
from tycoon.session import Pause, Session
from tycoon.transport import _Reply
from tycoon_bank import team_edits
from tycoon_cli.cluster.settings import Settings
from tycoon_core import (
    files,
    routes,
    shapes,
    signing,
    team_rules,
    team_values,
    tickets,
    tokens,
)
from tycoon_core.errors import TycoonError
from tycoon_core.messages import invitations, policy, settlement
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.jobs import Health
from tycoon_core.service import bodies
from tycoon_core.service.web import digest
from tycoon_hostagent import logfile
from tycoon_hostagent.keeper import protocol

KEY = signing.Key(bytes(32))
pack = msgspec.msgpack.encode
_TREE = {"same": "rack", "one_of": [{"hosts": 2, "time_s": 60.0}, {"all_of": [{"time_s": 9.0, "gpus": 1}]}]}
_TEAM = {"name": "a.b", "weight": 2.0, "members": {"ada": 1.0}, "max": {"cpus": 4.0}, "job_time_s": 9.0}
_BODIES = [
    (routes.SUBMIT, {"command": ["a"], "request": _TREE, "deadline": 2e9, "env": {"A": "b"}, "after": [1]}),
    (
        routes.SUBMIT,
        {"command": ["a", "{}"], "lines": "x", "array": "1", "cpus": 1.0, "bid": 2.0, "cwd": "/"},
    ),
    (routes.BID, {"share": 1.0, "max_price": 2.0, "budget": 3.0}),
    (routes.CHANGE_HOST, {"labels": {"a": "b"}, "dedicated": "d", "allowed": ["ada"]}),
    (routes.APPLY_POLICY, {"policy": {"income": 9.0, "currency": {"ceiling": 2.0}, "teams": [_TEAM]}}),
    (routes.CHANGE_TEAM, {"settings": _TEAM, "add": {"admins": ["ada"]}, "weights": {"bob": 2.0}}),
    (routes.CHANGE_TEAM, {"settings": {"weight": 2.0, "min": {"percent": 5.0}, "admins": ["ada"]}}),
    (routes.INVITE, {"name": "ada", "life_s": 60.0, "income": 1.0, "uses": 1}),
    (routes.TRANSFER, {"to": "ada", "credits": 1.0, "memo": "x"}),
    (routes.TRANSFER_MANY, {"transfers": [{"to": "ada", "credits": 1.0, "memo": "x"}]}),
]


def _request(data, media):
    """At each route that might take it, and as far as a handler that needs no state would go."""
    for route in dict(_BODIES):
        with contextlib.suppress(TycoonError):
            digest(request := bodies.decode(data, media, route.request))
            if route is routes.APPLY_POLICY:
                team_rules.checked_policy(request.policy)
            if route is routes.CHANGE_TEAM:
                before = policy.Policy(teams=[team_values.make_team("a", {})])
                pack(team_rules.checked_policy(team_edits.with_change(before, "a", request)))


@target(*(json.dumps(body) for _, body in _BODIES))
def json_request(data):
    _request(data, routes.JSON)


@target(*(pack(body) for _, body in _BODIES), is_msgpack=True)
def msgpack_request(data):
    _request(data, routes.MSGPACK)


def _depth(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(value, dict | list) else 0


def _judges_depth(check, decode, data):
    try:
        depth = _depth(decode(data))
    except (ValueError, RecursionError, TypeError, OverflowError):
        return check(data)
    refusal = None
    try:
        check(data)
    except TycoonError as error:
        refusal = error
    assert refusal or depth <= shapes.MAX_DEPTH
    # Of two values under one key the decoder keeps the last, so it may have seen less.
    assert not refusal or data.count(b"[") + data.count(b"{") + data.count(b"\x91") > shapes.MAX_DEPTH // 2
    return None


_NESTED = json.loads('{"a\\"[": [1.5, "]\\\\", ' + "[" * 30 + '"x", 300, null' + "]" * 30 + '], "b": {}}')


@target(json.dumps(_NESTED))
def json_shape(data):
    _judges_depth(shapes.check_json, msgspec.json.decode, data)


@target(pack(_NESTED), is_msgpack=True)
def msgpack_shape(data):
    _judges_depth(shapes.check_msgpack, msgspec.msgpack.decode, data)


_TICKET = tickets.Ticket("host", None, "c", "https://a:1", "https://a:2", bytes(32), bytes(16))


@target(tickets.to_text(_TICKET))
def ticket(data):
    tickets.from_text(typed(data))


@target(pack(_TICKET), is_msgpack=True)
def ticket_with_a_right_checksum(data):
    tickets.from_text(tickets.to_text(msgspec.Raw(data)))


def _authenticate(text):
    assert (
        tokens.authenticate(text, "c", "bank", {"ada": Member("ada", "user", KEY.public)}, NOW).name == "ada"
    )


@target(tokens.issue(KEY, "c", "ada", "bank", NOW, 60))
def token(data):
    _authenticate(typed(data))


@target(pack(tokens.Token("c", "ada", "bank", NOW + 60.0)), is_msgpack=True)
def token_with_a_right_signature(data):
    _authenticate(signing.to_text(KEY.sign(msgspec.Raw(data))))


_SIGNED = [
    settlement.Voucher("v", "ada", "host:a", 5, 9.0),
    settlement.Claim("v", {1: 2}, True),
    settlement.Receipt(1, b"d", "claim", "v", [("ada", 1)]),
    invitations.Succession(KEY.public),
]


@target(*map(pack, _SIGNED), is_msgpack=True)
def signed_message(data):
    for message in _SIGNED:
        with contextlib.suppress(TycoonError):
            signing.verify(KEY.sign(msgspec.Raw(data)), type(message), KEY.public)


_STORED = {"cluster.json": Addresses, "local.json": Settings, "identities/alice.json": Identity}


@target(*((ROOT / "tests/stored/format-1" / name).read_bytes() for name in _STORED))
def stored_document(data):
    for kind in _STORED.values():
        for stamped in (data, data.replace(b'.v1"', b'.v2"')):
            with contextlib.suppress(TycoonError):
                files.dump_document(files.parse_document(stamped, kind, "the file"))


@target(b"\1\0\0\0\3out\2\0\0\0\2er\1\0\0\0\1x")
def log_frames(data):
    with contextlib.suppress(ValueError):  # Its way to say that no frame starts there.
        runs, offset, _ = logfile.read_page(str(saved(data)), 0)
        assert sum(len(run) for _, run in runs) <= offset <= len(data)


_FATE = protocol.Fate(1, 2, True, protocol.Failure("x"), protocol.Exit(0, 1, 2.0))


@target(pack(protocol.Inventory(1, "l", 3, [_FATE])), pack(protocol.Wrote(1)), is_msgpack=True)
def keeper_frames(data):
    """Both ends are the same user's, so a damaged frame may raise, but where it is cut must not matter."""
    stream = protocol.frame(protocol.Wrote(7)) + protocol.frame(msgspec.Raw(data)) + data

    def messages(*parts):
        unframer, found = protocol.Unframer(protocol.FromKeeper), []
        with contextlib.suppress(ValueError, RecursionError):
            for part in parts:
                for message in unframer.feed(part):
                    found += [pack(message)]
        return found

    assert messages(stream) == messages(stream[:2], stream[2 : len(data)], stream[max(2, len(data)) :]) != []


def _http(status, body, *headers):
    head = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(head).encode() + body


@target(
    _http(200, pack(Health("bank", "c", "1")), "Tycoon-Heads: bank=https://a:1 broker=https://a:2"),
    _http(
        401,
        b'{"title": "x", "status": 401, "code": "token_expired", "detail": "Late."}',
        "Date: Mon, 04 Jan 2027 13:00:00 GMT",
    ),
    b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nmore",
    b"HTTP/1.1 502 X\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n",
)
def http_reply(data):
    class Wire(io.BytesIO):
        recv = io.BytesIO.read

    try:
        response = _Reply().read(Wire(data))
    except (OSError, httptools.HttpParserError):  # The transport takes these for no response.
        return
    steps = Session("c", "ada", KEY, {"bank": "https://a:1"}, "ca").call("bank", routes.HEALTH)
    step = next(steps)
    with contextlib.suppress(StopIteration):
        for _ in range(40):
            if isinstance(step, Pause):
                return
            step = steps.send(response)
