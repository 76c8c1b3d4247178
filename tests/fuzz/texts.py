"""The parsers of what people type and save."""

import io

import msgspec

from fuzz.targets import NOW, ROOT, saved, target, typed
from tycoon import job_file, lines, scripts, submission, team_file
from tycoon_broker.each_line import Lines
from tycoon_cli import transfer_file
from tycoon_cli.cluster import network
from tycoon_core import (
    dependencies,
    each_line,
    moments,
    progress,
    ranges,
    selectors,
    team_values,
    units,
)
from tycoon_core.messages import hosts, policy, specs
from tycoon_core.service import redis_urls
from tycoon_hostagent import capabilities
from tycoon_sim import traces

LABELS = {"arch": "x86_64", "mem": "64g", "cores": "8", "gpu.driver": "550.54.1", "rack": "r1"}
JOB_FILE = (ROOT / "examples/job.toml").read_bytes()
TEAM_FILE = (ROOT / "examples/teams.toml").read_bytes()
pack = msgspec.msgpack.encode


@target("arch=x86_64,mem>=64 GiB,gpu.driver>550.1,!spot,cores<9,rack notin (r1,r2),gpu")
def selector(data):
    found = selectors.parse_selector(typed(data))
    for requirement in found:
        requirement.matches(LABELS)
    assert selectors.parse_selector(",".join(map(str, found))) == found


@target("80:gpu.model=a100,cores>8; 20:rack=r1")
def preferences(data):
    assert all(1 <= each.weight <= 100 for each in selectors.parse_preferences(typed(data)))


@target('ada,2.5\r\nbob,1e3,"rent, in part"\n')
def transfers(data):
    transfer_file.read(io.BytesIO(data), "")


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
