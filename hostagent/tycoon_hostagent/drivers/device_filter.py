"""Denies character devices to a cgroup. It only ever narrows what the group's ancestors allow.

cgroup v1 has a controller for that. cgroup v2 asks BPF programs instead, which only root may load.
"""

import contextlib
import ctypes
import os
import platform
import stat
import struct
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from tycoon_hostagent import procfs

_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280}
_PROG_LOAD, _PROG_ATTACH, _PROG_DETACH, _PROG_QUERY = 5, 8, 9, 16
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_F_ALLOW_MULTI, _F_QUERY_EFFECTIVE = 2, 1
_ATTR_BYTES = 128
_DEVCG_DEV_CHAR = 2
_LOAD_WORD, _AND, _SET, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95


class Device(NamedTuple):
    major: int
    minor: int


def find_device(path: str) -> Device | None:
    with contextlib.suppress(OSError):
        if stat.S_ISCHR((node := os.stat(path)).st_mode):
            return Device(os.major(node.st_rdev), os.minor(node.st_rdev))
    return None


def deny_v1(group: str, devices: Collection[Device]) -> bool:
    for major, minor in devices:
        Path(group, "devices.deny").write_text(f"c {major}:{minor} rwm")
    # In a group that lists what it allows, denying one device does not narrow a wildcard.
    rules = (line.split() for line in procfs.read(f"{group}/devices.list").decode().splitlines())
    allowed = {numbers for kind, numbers, access in rules if kind == "c" and access != "m"}
    return not any(
        allowed & {"*:*", f"{major}:*", f"*:{minor}", f"{major}:{minor}"} for major, minor in devices
    )


def deny_v2(group: str, devices: Collection[Device]) -> bool:
    with contextlib.ExitStack() as stack:
        target = os.open(group, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, target)
        program = _load(b"".join(_instructions(devices)))
        stack.callback(os.close, program)
        before = _count_programs(target)
        _bpf(_PROG_ATTACH, "=4I", target, program, _ATTACH_CGROUP_DEVICE, _F_ALLOW_MULTI)
        if _count_programs(target) > before:
            return True
        # An ancestor's program was attached so as to yield to ours, which would allow all that it denies.
        _bpf(_PROG_DETACH, "=3I", target, program, _ATTACH_CGROUP_DEVICE)
        return False


def _instructions(devices: Collection[Device]) -> Iterable[bytes]:
    """Register 1 points at three words: access and kind of device, major, minor. Returning 0 denies."""
    kind, major, minor = 2, 3, 4
    for word, register in enumerate((kind, major, minor)):
        yield _instruction(_LOAD_WORD, register, source=1, offset=4 * word)
    yield _instruction(_AND, kind, value=0xFFFF)
    for device in devices:
        yield _instruction(_SKIP_UNLESS, kind, offset=4, value=_DEVCG_DEV_CHAR)
        yield _instruction(_SKIP_UNLESS, major, offset=3, value=device.major)
        yield _instruction(_SKIP_UNLESS, minor, offset=2, value=device.minor)
        yield _instruction(_SET, 0, value=0) + _instruction(_EXIT, 0)
    yield _instruction(_SET, 0, value=1) + _instruction(_EXIT, 0)


def _instruction(code: int, register: int, *, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)


def _load(code: bytes) -> int:
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    return _bpf(_PROG_LOAD, "=2I2Q", _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *addresses)[0]


def _count_programs(target: int) -> int:
    """Those that judge the group's devices, its ancestors' included."""
    _, answer = _bpf(_PROG_QUERY, "=3I", target, _ATTACH_CGROUP_DEVICE, _F_QUERY_EFFECTIVE)
    return int(struct.unpack_from("=4IQI", answer)[-1])


def _bpf(command: int, layout: str, *fields: int) -> tuple[int, bytes]:
    """The call's result, and its attributes as the kernel left them."""
    if (number := _BPF_SYSCALLS.get(platform.machine())) is None:
        raise OSError(f"the bpf call's number on {platform.machine()} is unknown")
    attributes = ctypes.create_string_buffer(struct.pack(layout, *fields), _ATTR_BYTES)
    result = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(number), ctypes.c_long(command), attributes, ctypes.c_long(_ATTR_BYTES)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result, attributes.raw
