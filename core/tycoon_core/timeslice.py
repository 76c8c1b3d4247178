"""Lets a process that does a little at a time get a busy core as soon as it wakes.

From Linux 6.12 a process with a shorter time slice need not wait for the end of another's. It gets no more of
the CPU for that, and needs no privilege. Earlier kernels ignore the request.
"""

import ctypes
import os
import struct

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(os.uname().machine)
_ATTRIBUTES = struct.Struct("IIQiIQQQ")
_NOT_FOR_CHILDREN = 1
_SHORTEST_NS = 100_000
_syscall = ctypes.CDLL(None).syscall


def shorten(pid: int = 0) -> None:
    """Its children get the usual slice. A refusal only costs time, so it goes unremarked."""
    policy, nice = os.sched_getscheduler(pid) & ~os.SCHED_RESET_ON_FORK, os.getpriority(os.PRIO_PROCESS, pid)
    if _SCHED_SETATTR and policy == os.SCHED_OTHER:
        wanted = _ATTRIBUTES.pack(_ATTRIBUTES.size, policy, _NOT_FOR_CHILDREN, nice, 0, _SHORTEST_NS, 0, 0)
        _syscall(_SCHED_SETATTR, pid, wanted, 0)
