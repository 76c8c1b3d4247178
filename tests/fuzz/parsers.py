"""Every parser, as a function of bytes with samples of what it takes.

A target may return, or raise a TycoonError. Anything else is a fault.
"""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import httptools
import msgspec

from tycoon import job_file, lines, scripts, submission, team_file
from tycoon.home import Addresses, Identity
from tycoon.session import Pause, Session
from tycoon.transport import _Reply
from tycoon_bank import team_edits
from tycoon_broker.lines import Lines
from tycoon_cli.cluster import network
from tycoon_cli.cluster.settings import Settings
from tycoon_core import (
    dependencies,
    each_line,
    files,
    moments,
    progress,
    ranges,
    routes,
    selectors,
    shapes,
    signing,
    team_rules,
    team_values,
    tickets,
    tokens,
    units,
)
from tycoon_core.errors import TycoonError
from tycoon_core.messages import hosts, invitations, policy, settlement, specs
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.jobs import Health
from tycoon_core.service import bodies, redis_urls
from tycoon_core.service.web import digest
from tycoon_hostagent import capabilities, logfile
from tycoon_hostagent.keeper import protocol
from tycoon_sim import traces

ROOT = Path(__file__).parents[2]
KEY = signing.Key(bytes(32))
NOW = 1_800_000_000
LABELS = {"arch": "x86_64", "mem": "64g", "cores": "8", "gpu.driver": "550.54.1", "rack": "r1"}
JOB_FILE = (ROOT / "examples/job.toml").read_bytes()
TEAM_FILE = (ROOT / "examples/teams.toml").read_bytes()
pack = msgspec.msgpack.encode


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    samples: list[bytes]
    is_msgpack: bool

    def __call__(self, data):
        try:
            self.parse(data)
        except TycoonError as refusal:
            if refusal.code == "internal":
                raise


TARGETS: dict[str, Target] = {}


def target(*samples, is_msgpack=False):
    def register(parse):
        encoded = [sample.encode() if isinstance(sample, str) else sample for sample in samples]
        TARGETS[parse.__name__] = Target(parse, encoded, is_msgpack)

    return register


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tycoon-fuzz-")


def saved(data, name="input"):
    (path := Path(_folder().name, name)).write_bytes(data)
    return path


def typed(data):
    """As a word of a command line arrives."""
    return os.fsdecode(data)


@target("arch=x86_64,mem>=64 GiB,gpu.driver>550.1,!spot,cores<9,rack notin (r1,r2),gpu")
def selector(data):
    found = selectors.parse_selector(typed(data))
    for requirement in found:
        requirement.matches(LABELS)
    assert selectors.parse_selector(",".join(map(str, found))) == found


@target("80:gpu.model=a100,cores>8; 20:rack=r1")
def preferences(data):
    assert all(1 <= each.weight <= 100 for each in selectors.parse_preferences(typed(data)))


@target("rack=2")
def spread(data):
    assert selectors.parse_spread(typed(data)).most > 0


@target("vision, speech")
def tolerations(data):
    hosts.parse_tolerations(typed(data))


@target("3-5,9,20-21,100-200:4,101-201:6%4")
def array(data):
    tasks = ranges.parse_array(typed(data))
    for position in (0, len(tasks) // 2, len(tasks) - 1):
        assert tasks.position(tasks[position]) == position


@target("24 GiB", "1.5t")
def size(data):
    units.format_size(units.parse_size(typed(data)))


@target("1h 30m", "2-00:00:00", "2.5 days")
def duration(data):
    units.format_duration(units.parse_duration(typed(data)))


@target("in 90m", "tomorrow 9:00", "5:30pm on friday", "2027-03-01T17:00:00.5+01:00", "2027-03-01 at noon")
def moment(data):
    assert moments.parse_moment(typed(data), NOW) > NOW


@target("12, any:13:14,afternotok:15")
def dependency(data):
    found = dependencies.parse_dependencies([typed(data)])
    assert dependencies.parse_dependencies(dependencies.format_dependencies(found)) == found


@target("0.4\n", "step 3\n40%", "4/10")
def progress_file(data):
    assert 0 <= (progress.parse_progress(data.decode(errors="replace")) or 0) <= 1


@target("10.0.0.1", "[fe80::1]", "head.lab.example")
def address(data):
    network.parse_address(typed(data), "--advertise")


@target("redis://u:p@h:6379/0?socket_timeout=1", "rediss+sentinel://u:p@a:1,b/name/2?replicas=2")
def redis_url(data):
    redis_urls.connect(typed(data))


@target("processor : 0\nvendor_id : GenuineIntel\nmodel name : Intel(R) Xeon(R) @ 2.0GHz\nflags : avx2 fma\n")
def cpuinfo(data):
    capabilities.cpu_labels(data.decode(errors="replace"))


@target(b"\xef\xbb\xbfone two\r\n\n  three\rfour")
def lines_file(data):
    text = lines.read_lines(saved(data))
    kept = Lines.unpack(Lines(text).packed)
    assert [kept[number + 1] for number in range(len(kept))] == text.split(b"\n")


@target(b"sh\0-c\0gzip $TYCOON_LINE", b"convert\0{}\0{}.png")
def each_line_command(data):
    argv = data.split(b"\0")
    each_line.check_command([word.decode(errors="replace") for word in argv])
    assert each_line.with_line(argv, b"line")


@target(b"\xef\xbb\xbf#!/bin/sh\r\necho hi\r\n")
def script(data):
    assert scripts.read_script(saved(data)).strip()


@target(
    JOB_FILE,
    'command = "train --fast"\ncpus = 2\nmem = "4G"\ntime = "1h"\narray = "1-9"\nbid = 1.5\nretries = 2\n'
    'require = ["a=b"]\nafter = [1, "any:2"]\ndeadline = 2030-01-01T00:00:00\nenv = { A = "b", C = 1 }\n',
    'command = ["x"]\nfade = "1h"\n[request]\ntime = "1h"\ncpus = 2\nmem = "1G"\ngpus = 1\n'
    'all_of = [{ hosts = 2, spread = "rack" }, { one_of = [{ require = "a" }] }]\n',
)
def job(data):
    options = job_file.read_job(saved(data))
    for naming_a_file in ("script", "each_line"):
        options.pop(naming_a_file, None)
    spec = submission.make_spec(options.pop("command", []), options | {"inherit_env": False})
    assert msgspec.msgpack.decode(pack(spec), type=specs.JobSpec) == spec


@target(TEAM_FILE)
def teams(data):
    loaded, _ = team_file.load(io.BytesIO(data))
    assert team_file.load(team_file.dump(policy.PolicyInfo(1, loaded, 0)))[0] == loaded


@target("max cpus=64,gpus=8,mem=256G", "members ada,bob=2,@phd", "job_time 4h", "min 25%", "job_mem 1G")
def team_setting(data):
    key, _, value = typed(data).partition(" ")
    team_values.read_settings("research", {key: value})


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


@target("; MaxProcs: 16\n1 50 0 100 4 -1 -1 4 600 -1 1 3 1 -1 -1 -1 -1 -1\n")
def swf_trace(data):
    traces.read(saved(data))


@target(
    "JobID|User|Submit|Start|End|Elapsed|Timelimit|AllocTRES\n"
    "7|ana|2025-03-01T09:00:00|2025-03-01T09:00:10|2025-03-02T11:00:10|1-02:00:00|30:05|cpu=8,gres/gpu=1,mem=32G\n",
    "JobID,UID,Submit,Start,End,NCPUS,ReqMem,NNodes\n8_1,5,1740000000,1740000010,1740000090,2,4000Mn,2\n",
)
def sacct_trace(data):
    traces.read(saved(data))


@target(
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\n"
    "b,2500,2048,1,250,T4,100,400,100\n\fsn,cpu_milli,memory_mib,gpu,model\nn0,32000,4096,2,T4\n"
)
def alibaba_trace(data):
    pods, _, nodes = data.partition(b"\f")
    traces.read(saved(pods), saved(nodes, "nodes"))
