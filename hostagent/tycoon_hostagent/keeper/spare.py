"""A process forked ahead of need. It waits inside its slot, takes on the job's identity, and spawns it.

Forking and entering a cgroup take milliseconds; done early, neither delays a job. The job is inside its
slot from its first instruction, and inherits no variable, file or signal setting from the services.

An exec would have the job wait while the kernel takes this interpreter's memory apart, and an early exit
would kill a program that asks to die with its parent. So the spare stays, asleep, until the job has ended.
It never reaps the job: that is left to the keeper, which therefore loses nothing if a spare is killed.
"""

import contextlib
import errno
import gc
import os
import pwd
import resource
import select
import signal
import socket
import stat
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

from tycoon_hostagent.keeper.protocol import EXPENDABLE_SCORE, Failure, OutputFile, Prepare, Program

_CONTROL, _ORDERS = 3, 4
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)
_LEAVE_AFTER_MS = 50
_SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]
_REHEARSAL = msgspec.msgpack.encode(
    Program("", "", [b"-"], None, {b"N%d" % n: b"v" * n for n in range(64)}, b"/", 0)
)
_decode_program = msgspec.msgpack.Decoder(Program).decode


class _Refused(Exception):
    def __init__(self, detail: str, *, declined: bool = False) -> None:
        self.failure = Failure(detail, declined)


class Spare:
    """The keeper's handle. `control` yields the job's pid or a Failure."""

    def __init__(self, place: Prepare, *, early: bool) -> None:
        self.thaw_files = place.thaw_files
        opened: list[int] = []
        try:
            opened += os.pipe()
            opened += os.pipe()
            opened += (end.detach() for end in socket.socketpair())
            opened.append(os.memfd_create("orders"))
            self.pid = os.fork()
        except OSError:
            for descriptor in opened:
                os.close(descriptor)
            raise
        self.stdout, stdout, self.stderr, stderr, self.control, control, self._orders = opened
        if not self.pid:
            _live(place, early, stdout, stderr, control, self._orders)
        for descriptor in (stdout, stderr, control):
            os.close(descriptor)
        for descriptor in (self.stdout, self.stderr, self.control):
            os.set_blocking(descriptor, False)  # A job can read its own output before the keeper does.

    def launch(self, program: bytes, script_folder: str, stdin: int | None = None) -> None:
        # Through a memory file, so that a large program never makes the keeper wait for a reader.
        os.pwrite(self._orders, program, 0)
        word = b">" + os.fsencode(script_folder)
        if stdin is None:
            os.write(self.control, word)
        else:
            with socket.socket(fileno=os.dup(self.control)) as control:
                socket.send_fds(control, [word], [stdin])
        os.close(self._orders)

    def dismiss(self) -> None:
        """The process exits when it finds its control socket closed."""
        for descriptor in (self.stdout, self.stderr, self.control, self._orders):
            os.close(descriptor)


def _live(place: Prepare, early: bool, stdout: int, stderr: int, control: int, orders: int) -> NoReturn:
    try:
        gc.disable()
        signal.set_wakeup_fd(-1)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        for target, source in {1: stdout, 2: stderr, _CONTROL: control, _ORDERS: orders}.items():
            os.dup2(source, target, inheritable=target < _CONTROL)
        os.closerange(_ORDERS + 1, _FILE_LIMITS[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMITS)
        try:
            if early:
                _rehearse()  # Outside the slot, so that the job is not charged for it.
            ways_out = [os.open(path, os.O_WRONLY) for path in place.exit_files]  # While still allowed to.
            _enter(place)
            word, given, *_ = socket.recv_fds(orders_from := socket.socket(fileno=_CONTROL), 4096, 1)
            orders_from.detach()
            for descriptor in given:
                _make_stdin(descriptor)
            if word:
                pid = _spawn(_decode_program(os.pread(_ORDERS, os.fstat(_ORDERS).st_size, 0)), word[1:])
                with contextlib.suppress(ConnectionError):
                    os.write(_CONTROL, msgspec.msgpack.encode(pid))
                _outlast(pid, ways_out)
        except _Refused as refusal:
            os.write(_CONTROL, msgspec.msgpack.encode(refusal.failure))
        except Exception as error:
            os.write(_CONTROL, msgspec.msgpack.encode(failure_of(error)))
    finally:
        os._exit(127)


def failure_of(error: Exception) -> Failure:
    no_room = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return Failure(f"The host could not set the job up: {error!r}.", declined=no_room, no_room=no_room)


def _enter(place: Prepare) -> None:
    for path in place.entry_files:
        with open(path, "wb", buffering=0) as file:
            file.write(b"0")
    os.sched_setaffinity(0, place.cpus)


def _make_stdin(descriptor: int) -> None:
    os.dup2(descriptor, 0)
    os.close(descriptor)


def _outlast(pid: int, ways_out: list[int]) -> None:
    os.closerange(0, _ORDERS + 1)
    with contextlib.suppress(OSError):
        os.chdir("/")
        # Left in the slot of a starved job, this process would be slow to pass on the job's end.
        ended = select.poll()
        ended.register(os.pidfd_open(pid))
        if not ended.poll(_LEAVE_AFTER_MS):
            for descriptor in ways_out:
                os.write(descriptor, b"0")
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)


def _rehearse() -> None:
    """Take the page faults of a fresh fork, and load the name services, while nobody is waiting."""
    _decode_program(_REHEARSAL)
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid())
        os.getgrouplist(user.pw_name, user.pw_gid)


def _spawn(program: Program, script_folder: bytes) -> int:
    user = _find_user(program.account, program.unix_user)
    argv = program.argv
    # Opened now, since a process that has changed its user no longer owns its files in /proc.
    oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR) if program.expendable else None
    if program.script is not None:
        argv = _unpack_script(program.script, argv, script_folder, user)
    if program.helpers:
        folder = _unpack_helpers(program.helpers, script_folder)
        program.env[b"PATH"] = folder + b":" + program.env.get(b"PATH", _DEFAULT_PATH)
    if program.stdin is not None:
        _make_stdin(os.memfd_create("stdin"))
        os.pwrite(0, program.stdin, 0)
    unpack = _open_upload(program) if program.archive else None
    os.chdir("/")  # No relative path may start in the agent's folder.
    if most := program.most_for_user:
        limits = resource.getrlimit(resource.RLIMIT_NPROC)
        soft, hard = (most if limit == resource.RLIM_INFINITY else min(limit, most) for limit in limits)
        resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    if os.geteuid() == 0:
        for output in (1, 2):
            os.fchown(output, user.pw_uid, user.pw_gid)  # Or the job could not open /dev/stdout.
        if os.isatty(0) or stat.S_ISFIFO(os.fstat(0).st_mode):
            os.fchown(0, user.pw_uid, -1)
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    if unpack:
        unpack()
    os.umask(program.umask)
    name, home = os.fsencode(user.pw_name), os.fsencode(user.pw_dir)
    cwd = program.cwd or home
    try:
        os.chdir(cwd)
    except OSError as error:
        raise _Refused(
            f"{user.pw_name} cannot enter the working folder {_show(cwd)}: {error.strerror}."
        ) from None
    env = {b"HOME": home, b"USER": name, b"LOGNAME": name, b"PWD": cwd, b"PATH": _DEFAULT_PATH} | program.env
    redirections: list[tuple[Any, ...]] = [
        each for file in program.output_files for each in _redirect(file, cwd)
    ]
    if os.isatty(0):  # Opened by the leader of a new session, it becomes that session's controlling terminal.
        redirections = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(0), os.O_RDWR, 0)]
        redirections += [(os.POSIX_SPAWN_DUP2, 0, descriptor) for descriptor in (1, 2)]
    try:
        os.putenv(b"PATH", env[b"PATH"])  # posix_spawnp searches the caller's.
        with contextlib.nullcontext() if oom_score is None else _expendable(oom_score):
            return os.posix_spawnp(
                argv[0], argv, env, file_actions=redirections, setsid=True, setsigdef=_SIGNALS, setsigmask=()
            )
    except OSError as error:
        raise _Refused(_explain(argv, error)) from None


def _open_upload(program: Program) -> Callable[[], None]:
    """The job's user may be able to read neither the archive nor the code that unpacks it."""
    import gzip  # noqa: F401

    from tycoon_hostagent.keeper.unpacking import provide

    archive = open(program.archive, "rb") if os.path.exists(program.archive) else None  # noqa: SIM115

    def unpack() -> None:
        cwd = program.cwd or b""
        try:
            with archive or contextlib.nullcontext():
                os.umask(0o077)
                provide(archive, os.fsdecode(cwd))
        except ValueError as error:
            raise _Refused(f"The upload cannot be unpacked: {error}.") from None
        except OSError as error:
            detail = f"Cannot unpack the upload into {_show(cwd)}: {error.strerror or error}."
            raise _Refused(detail, declined=True) from None

    return unpack


def _redirect(file: OutputFile, cwd: bytes) -> list[tuple[int, int, int]]:
    path, flags = os.path.join(cwd, file.path), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    try:
        # Without waiting, as it would at a FIFO that nobody reads.
        opened = os.open(path, flags | os.O_NONBLOCK | os.O_TRUNC * file.is_emptied, 0o666)
    except OSError as error:
        raise _Refused(f"Cannot write the job's output to {_show(path)}: {error.strerror}.") from None
    os.set_blocking(opened, True)
    what = "errors go" if file.descriptors == [2] else "output goes"
    os.write(2, f"The job's {what} to {_show(path)}.\n".encode())
    return [(os.POSIX_SPAWN_DUP2, opened, descriptor) for descriptor in file.descriptors]


@contextlib.contextmanager
def _expendable(oom_score: int) -> Iterator[None]:
    """The job inherits the score. This process gives it up again, since its death would free nothing."""
    before = os.read(oom_score, 16)
    os.write(oom_score, EXPENDABLE_SCORE)
    yield
    with contextlib.suppress(OSError):
        os.write(oom_score, before)


def refusal_of(account: str, unix_user: str) -> str | None:
    """Why this host cannot run the account's jobs, if it cannot."""
    try:
        _find_user(account, unix_user)
    except _Refused as refusal:
        return refusal.failure.detail
    return None


def _find_user(account: str, unix_user: str) -> pwd.struct_passwd:
    fix = f"An administrator can map it with `tycoon account set {account} --unix-user USER`."
    try:
        user = pwd.getpwnam(unix_user)
    except KeyError:
        detail = f"The account {account} needs the Unix user {unix_user!r}, unknown here."
        raise _Refused(f"{detail} {fix}", declined=True) from None
    if os.geteuid() not in (0, user.pw_uid):
        detail = f"This host's agent is not root, so it cannot run jobs as {unix_user}."
        raise _Refused(f"{detail} {fix}", declined=True)
    return user


def _unpack_script(script: bytes, argv: list[bytes], folder: bytes, user: pwd.struct_passwd) -> list[bytes]:
    path = os.path.join(folder, os.path.basename(argv[0]) or b"script")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o500), "wb") as file:
        file.write(script)
        os.fchown(file.fileno(), user.pw_uid, -1)
    os.chmod(folder, 0o711)
    # The #! line is read here as the kernel would, because temporary folders are often mounted noexec.
    interpreter = script[2:].partition(b"\n")[0].strip().split(None, 1) if script.startswith(b"#!") else []
    return [*(interpreter or [b"/bin/sh"]), path, *argv[1:]]


def _unpack_helpers(helpers: dict[bytes, bytes], script_folder: bytes) -> bytes:
    os.mkdir(folder := os.path.join(script_folder, b".helpers"))
    os.chmod(folder, 0o755)
    for name, text in helpers.items():
        with open(path := os.path.join(folder, name), "xb") as file:
            file.write(text)
            os.fchmod(file.fileno(), 0o555)
        if not os.access(path, os.X_OK):
            raise _Refused(
                f"This host's /tmp is mounted noexec, so it has no {name.decode()}.", declined=True
            )
    return folder


def _explain(argv: list[bytes], error: OSError) -> str:
    word, hint = argv[0], ""
    if error.errno == errno.ENOENT and b"/" in word and os.path.isfile(word):
        hint = " The file exists, so its #! line names a missing program, or ends in CRLF."
    elif error.errno == errno.ENOENT and any(char in b" \t\n|&;<>$*" for char in word):
        hint = " That is one word, and no shell reads it. For shell syntax use: -- sh -c '...'"
    elif error.errno == errno.ENOENT and os.path.isfile(word):
        hint = f" It is not on the PATH; write ./{os.fsdecode(word)} for the file in the working folder."
    elif error.errno in (errno.EACCES, errno.ENOEXEC) and os.path.isfile(word):
        hint = " If it is a script, leave out the `--` before it, or name the program that runs it."
    return f"Cannot run {_show(word)}: {error.strerror}.{hint}".encode(errors="replace").decode()


def _show(text: bytes) -> str:
    return repr(text[:500].decode(errors="replace"))
