"""What a user passes, and the process they pass it from, reaches the job as they meant it."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

from tycoon.submission import Options, check_options, make_spec, read_script
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.specs import MAX_SCRIPT_BYTES
from tycoon_core.text import text_bytes

SCRIPT = b"#!/bin/sh\necho hi\n"
BOM = b"\xef\xbb\xbf"


def spec(**options):
    return make_spec(["true"], options)


@pytest.fixture
def saved(tmp_path):
    def save(data, name="job.sh"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("start", [b"", BOM, b"\n  \n", BOM + b"\n"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_script_loses_what_editors_add(saved, start, newline):
    assert read_script(saved((start + SCRIPT).replace(b"\n", newline))) == SCRIPT


@pytest.mark.parametrize("data", [SCRIPT + b"\0\r\n\xff", SCRIPT + b"printf 'a\rb'\n", b"\necho \xe9\n"])
def test_script_keeps_bytes_that_mean_something(saved, data):
    assert read_script(saved(data)) == data


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_script_in_a_wide_encoding_is_refused(saved, encoding):
    with pytest.raises(InvalidInput, match="UTF-8"):
        read_script(saved(SCRIPT.decode().encode(encoding)))


def test_unusable_script_is_refused_with_the_reason(saved, tmp_path):
    for path, reason in [
        (saved(BOM + b" \r\n", "blank.sh"), "empty"),
        (saved(b"print(1)\n", "train.py"), "no #! line"),
        (saved(b"#" * (MAX_SCRIPT_BYTES + 1)), "is over"),
        (tmp_path / "missing.sh", "No such file"),
        (tmp_path, "directory"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            read_script(path)


def test_script_travels_with_its_name_and_arguments(saved):
    made = make_spec(["x"], {"script": (path := saved(SCRIPT))})
    assert (made.command, made.script) == ([str(path), "x"], SCRIPT)


def test_arguments_keep_every_byte():
    command = make_spec(["echo", "", "a b $HOME *", b"\xff", "\udcfe", Path("p")], {}).command
    assert list(map(text_bytes, command)) == [b"echo", b"", b"a b $HOME *", b"\xff", b"\xfe", b"p"]


@pytest.mark.parametrize("command", ["echo hi", [], [""], ["echo", 5], ["echo", "a\0b"]])
def test_command_that_cannot_run_is_refused(command):
    with pytest.raises(InvalidInput):
        make_spec(command, {})


def test_environment_is_inherited_without_the_submitters_identity_or_job(monkeypatch):
    own = ["HOME", "USER", "TYCOON_JOB_ID", "TYCOON_TASK_ID", "TYCOON_ATTEMPT"]
    for name in [*own, "KEPT", "REPLACED"]:
        monkeypatch.setenv(name, "a\n\udcff")
    env = spec(env={"REPLACED": "new"}).env
    assert (text_bytes(env["KEPT"]), env["REPLACED"]) == (b"a\n\xff", "new")
    assert not env.keys() & own
    assert spec(inherit_env=False, env={"HOME": "/x"}).env == {"HOME": "/x"}


@pytest.mark.parametrize(("job_cpus", "inherited"), [(None, "2"), ("4", "2"), ("2", None)])
def test_thread_count_is_inherited_only_if_the_user_chose_it(monkeypatch, job_cpus, inherited):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.delenv("TYCOON_CPUS", raising=False)
    if job_cpus:
        monkeypatch.setenv("TYCOON_CPUS", job_cpus)
    assert spec().env.get("OMP_NUM_THREADS") == inherited


def test_working_folder_is_made_absolute_and_must_exist(tmp_path, monkeypatch):
    (folder := tmp_path / "a b").mkdir()
    monkeypatch.chdir(folder)
    assert (spec().cwd, spec(cwd="sub").cwd) == (str(folder), str(folder / "sub"))
    folder.rmdir()
    with pytest.raises(InvalidInput, match="no longer exists"):
        spec()


def test_threads_submitting_together_all_see_the_real_umask(monkeypatch):
    masks, together = [0o022], threading.Barrier(2)

    def umask(mask):
        old, masks[0] = masks[0], mask
        with suppress(threading.BrokenBarrierError):
            together.wait(0.1)
        return old

    monkeypatch.setattr(os, "umask", umask)
    with ThreadPoolExecutor(2) as pool:
        assert [made.umask for made in pool.map(lambda _: spec(), range(2))] == [0o022, 0o022]
    assert masks == [0o022]


def test_options_take_units_and_any_case():
    made = spec(mem="2G", time=timedelta(minutes=90), urgency=" High ")
    assert (made.mem_bytes, made.time_s, made.urgency) == (2 << 30, 5400, "high")


@pytest.mark.parametrize("option", ["cpus", "mem", "time", "bid", "budget"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, 1e30, True, "60"])
def test_senseless_number_is_refused(option, value):
    with pytest.raises(InvalidInput):
        spec(**{option: value})


@pytest.mark.parametrize("options", [{"bid": 1, "urgency": "low"}, {"urgency": "asap"}, {"env": {"A=B": ""}}])
def test_contradictory_or_unknown_choice_is_refused(options):
    with pytest.raises(InvalidInput):
        spec(**options)


def test_misspelt_option_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"'cpu'.*cpus"):
        check_options({"cpu": 2}, Options)


@pytest.mark.parametrize("option", ["mem", "gpu_mem"])
def test_bare_size_counts_bytes_and_one_meant_in_another_unit_is_refused(option):
    assert getattr(spec(**{option: 2 << 30}), f"{option}_bytes") == 2 << 30
    for number in (4, 0.5, 4096):
        with pytest.raises(InvalidInput, match=f"{option}={number} counts bytes"):
            spec(**{option: number})


def test_preemptible_is_true_or_false():
    assert [spec(preemptible=answer).preemptible for answer in (True, False, None)] == [True, False, False]
    with pytest.raises(InvalidInput, match="True or False, not 'no'"):
        spec(preemptible="no")


def test_choice_of_cards_by_variable_is_refused_unless_it_is_only_passed_along(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert spec(env={**os.environ, "A": "b"}).env["A"] == "b"
    for env in ({"CUDA_VISIBLE_DEVICES": "1"}, {**os.environ, "CUDA_VISIBLE_DEVICES": "0"}):
        with pytest.raises(InvalidInput, match="the host sets it"):
            spec(env=env)
