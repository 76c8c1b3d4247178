"""The targets for what an upload is made of."""

import contextlib
import gzip
import io
import tarfile
import tempfile
from pathlib import Path

from fuzz.targets import target
from tycoon import packing
from tycoon_hostagent.keeper import unpacking


@target("*.log\n!keep.log\n/build/\n**/a[0-9]?\n\\#x\\ \n")
def ignore_file(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, ".gitignore").write_bytes(data)
        packing.pack(folder)


def _headers(*entries):
    for name, kind in entries:
        entry = tarfile.TarInfo(name)
        entry.type, entry.linkname = kind, "b"
        yield entry.tobuf()


@target(b"".join(_headers(("a", tarfile.DIRTYPE), ("a/\u00e9", tarfile.REGTYPE), ("a/c", tarfile.SYMTYPE))))
def upload(data):
    # The process that starts a job reports these two as its failure to launch.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(ValueError, OSError):
        unpacking.unpack(io.BytesIO(gzip.compress(data)), f"{folder}/work")
