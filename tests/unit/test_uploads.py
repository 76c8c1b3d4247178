"""Packing a folder, unpacking it, and removing it."""

import getpass
import io
import os
import random
import secrets
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tycoon import packing
from tycoon_core.errors import InvalidInput, TooLarge
from tycoon_core.messages.inputs import UPLOAD_FOLDER
from tycoon_hostagent.keeper.unpacking import provide, unpack
from tycoon_hostagent.log_retention import LogRetention


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def copy_of(folder, target):
    unpack(io.BytesIO(packing.pack(str(folder))), str(target))
    return {str(path.relative_to(target)) for path in target.rglob("*") if not path.is_dir()}


def test_what_git_ignores_is_left_out_unless_tycoonignore_takes_it_back(tmp_path):
    rules = {
        ".git/info/exclude": "mine",
        ".gitignore": "\ufeff*.log\r\n/app/build/\r\ndata/\r\n!\r\n",
        "app/.tycoonignore": "!data/\nsecret",
        "app/sub/.gitignore": "!keep.log\n/here",
    }
    sent = ["a.py", "data/x", "sub/keep.log", "here", "sub/build/y"]
    left = ["a.log", "build/x", "mine", "secret", "sub/here", "sub/other.log", "sub/.git/HEAD"]
    repository = fill(tmp_path / "repo", rules | {f"app/{name}": "" for name in sent + left})
    assert copy_of(repository / "app", tmp_path / "copy") == {*sent, ".tycoonignore", "sub/.gitignore"}
    assert copy_of(repository / "app/build", tmp_path / "ignored") == {"x"}


@pytest.mark.skipif(not shutil.which("git"), reason="git is what it is compared with")
def test_patterns_mean_what_they_mean_to_git(tmp_path):
    patterns = r"*.log keep.log data data/ data/* data/** * */ /a.py **/sub data/**/x.log /* **/ ?.py [^a]*"
    patterns += r" sub/data [z-a] [[:digit:]]* \#1 #1 a\* ** data/sub/**"
    choices, chance = [*patterns.split(), "a.py  ", r"b\ "], random.Random(1)
    names = ("a.py", "keep.log", "x.log", "#1", "1", "a*", "b ")
    for case in range(60):
        files = {f"{folder}/{name}": "" for folder in (".", "data", "data/sub", "sub/data") for name in names}
        for name in (".gitignore", "data/.gitignore"):
            files[name] = "\n".join(chance.choice(("", "!")) + each for each in chance.sample(choices, 3))
        fill(tmp_path / str(case), files)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-zo", "--exclude-per-directory=.gitignore"], cwd=tmp_path
    )
    with tarfile.open(fileobj=io.BytesIO(packing.pack(str(tmp_path)))) as tar:
        assert {entry.name for entry in tar if entry.isfile()} == set(listed.decode().split("\0")[:-1])


def test_modes_times_links_and_odd_names_are_kept(tmp_path):
    odd, copy = os.fsdecode(b"caf\xe9\n" + b"x" * 200), tmp_path / "copy"
    folder = fill(tmp_path / "folder", {"run": "x", odd: "odd"})
    (folder / "run").chmod(0o4751)
    os.utime(folder / "run", (1000.5, 1000.5))
    (folder / "empty").mkdir()
    (folder / "out").symlink_to("/nowhere")
    (folder / "empty-not").symlink_to(folder / "run")
    os.mkfifo(folder / "fifo")
    assert copy_of(folder, copy) == {"run", odd, "out", "empty-not"}
    assert ((copy / "run").stat().st_mode & 0o7777, (copy / "run").stat().st_mtime) == (0o751, 1000.5)
    assert [os.readlink(copy / name) for name in ("out", "empty-not")] == ["/nowhere", "run"]
    assert (copy / "empty").is_dir()
    assert packing.pack(str(folder)) == packing.pack(str(folder))


def test_a_folder_over_a_limit_is_refused_with_its_largest_files(tmp_path, monkeypatch):
    os.truncate(fill(tmp_path, {"small": "x", "sub/model": ""}) / "sub/model", 1 << 30)
    with pytest.raises(TooLarge, match=r"largest files are 'sub/model' \(1 ?G"):
        packing.pack(str(tmp_path))
    (tmp_path / "sub/model").write_bytes(os.urandom(200_000))
    monkeypatch.setattr(packing, "MAX_ARCHIVE_BYTES", 50_000)
    with pytest.raises(TooLarge, match=r"compressed.*'sub/model'"):
        packing.pack(str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "sub"))
    with pytest.raises(InvalidInput, match="whole home"):
        packing.pack(str(tmp_path))


@pytest.mark.parametrize(
    "entries",
    [
        [("../../out/file", tarfile.REGTYPE)],
        [("{out}/file", tarfile.REGTYPE)],
        [("link", tarfile.SYMTYPE), ("link/file", tarfile.REGTYPE)],
        [("link", tarfile.SYMTYPE), ("link", tarfile.DIRTYPE), ("link/file", tarfile.REGTYPE)],
        [("hard", tarfile.LNKTYPE)],
        [("fifo", tarfile.FIFOTYPE)],
    ],
)
def test_no_entry_leads_out_and_a_refused_archive_leaves_nothing(tmp_path, entries):
    (out := tmp_path / "out").mkdir()
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz") as tar:
        for name, kind in entries:
            entry = tarfile.TarInfo(name.format(out=out))
            entry.type, entry.linkname = kind, str(out)
            tar.addfile(entry)
    with pytest.raises((ValueError, FileExistsError)):
        provide(io.BytesIO(archive.getvalue()), str(tmp_path / "private/work"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["out", "private"]


def test_a_folder_is_kept_as_long_as_a_log(tmp_path):
    name, now_s = f"1-{secrets.token_hex(8)}", 0
    work, note = Path(UPLOAD_FOLDER.format(name)), f"uploads/{name}.v1"
    fill(tmp_path, {note: getpass.getuser(), "logs/other": ""})
    retention = LogRetention(tmp_path, 100, lambda: now_s)
    try:
        fill(work, {"locked/result": "42"})
        (work / "locked").chmod(0o500)
        for in_use, is_kept in (([note], True), ([], True), ([], False)):
            now_s += 1000
            retention.sweep(in_use)
            assert work.parent.exists() == (tmp_path / note).exists() == is_kept
    finally:
        shutil.rmtree(work.parent, ignore_errors=True)
