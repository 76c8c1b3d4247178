"""What a spare does to start a job: it takes on the job's user, folder and files, and spawns the program."""

import contextlib
import errno
import os
import pwd
import resource
import signal
import stat
from collections.abc import Callable, Iterator
from typing import Any

from tycoon_hostagent.keeper.batch import Runner
from tycoon_hostagent.keeper.protocol import EXPENDABLE_SCORE, Failure, OutputFile, Program, Step

_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
SIGNALS = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]


class Refused(Exception):
    def __init__(self, detail: str, *, declined: bool = False) -> None:
        self.failure = Failure(detail, declined)


def make_stdin(descriptor: int) -> None:
    os.dup2(descriptor, 0)
    os.close(descriptor)


def start(program: Program, script_folder: bytes, orders: int) -> int:
    """Returns the job's pid."""
    user = _find_user(program.account, program.unix_user)
    # Opened now, since a process that has changed its user no longer owns its files in /proc.
    oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR) if program.expendable else None
    script = None if program.script is None else _unpack_script(program, script_folder, user)
    runner = Runner(program, orders, script[-1] if script else None) if program.followers else None
    if program.helpers:
        folder = _unpack_helpers(program.helpers, script_folder)
        program.env[b"PATH"] = folder + b":" + program.env.get(b"PATH", _DEFAULT_PATH)
    if program.stdin is not None:
        make_stdin(os.memfd_create("stdin"))
        os.write(0, program.stdin)
    _become(user, program)
    name, home = os.fsencode(user.pw_name), os.fsencode(user.pw_dir)
    cwd = program.cwd or home
    env = {b"HOME": home, b"USER": name, b"LOGNAME": name, b"PWD": cwd, b"PATH": _DEFAULT_PATH} | program.env
    os.putenv(b"PATH", env[b"PATH"])  # posix_spawnp searches the caller's.
    terminal = _take_terminal()

    def spawn(step: Step) -> int:
        _enter_folder(cwd, user)  # For each task, since the last may have replaced it.
        argv = step.argv or program.argv
        if program.stdin is not None:
            os.lseek(0, 0, os.SEEK_SET)
        argv = [*script, *argv[1:]] if script else argv
        opened = {_open_output(file, cwd): file.descriptors for file in step.output_files}
        return _spawn(argv, env | step.env, opened, terminal)

    first = Step(None, program.own_env, program.output_files)
    with contextlib.nullcontext() if oom_score is None else _expendable(oom_score):
        return runner.run([first, *program.followers], spawn) if runner else spawn(first)


def _become(user: pwd.struct_passwd, program: Program) -> None:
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


def _enter_folder(cwd: bytes, user: pwd.struct_passwd) -> None:
    try:
        os.chdir(cwd)
    except OSError as error:
        raise Refused(
            f"{user.pw_name} cannot enter the working folder {_show(cwd)}: {error.strerror}."
        ) from None


def _take_terminal() -> list[tuple[Any, ...]]:
    """Opened by the leader of a new session, it becomes that session's controlling terminal."""
    if not os.isatty(0):
        return []
    copies = [(os.POSIX_SPAWN_DUP2, 0, descriptor) for descriptor in (1, 2)]
    return [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(0), os.O_RDWR, 0), *copies]


def _spawn(
    argv: list[bytes], env: dict[bytes, bytes], opened: dict[int, list[int]], terminal: list[Any]
) -> int:
    """`opened` says which of the job's descriptors each file becomes."""
    actions = terminal or [(os.POSIX_SPAWN_DUP2, file, each) for file in opened for each in opened[file]]
    try:
        return os.posix_spawnp(
            argv[0], argv, env, file_actions=actions, setsid=True, setsigdef=SIGNALS, setsigmask=()
        )
    except OSError as error:
        raise Refused(_explain(argv, error)) from None
    finally:
        for file in opened:
            os.close(file)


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
            raise Refused(f"The upload cannot be unpacked: {error}.") from None
        except OSError as error:
            detail = f"Cannot unpack the upload into {_show(cwd)}: {error.strerror or error}."
            raise Refused(detail, declined=True) from None

    return unpack


def _open_output(file: OutputFile, cwd: bytes) -> int:
    path, flags = os.path.join(cwd, file.path), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY
    try:
        # Without waiting, as it would at a FIFO that nobody reads.
        opened = os.open(path, flags | os.O_NONBLOCK | os.O_TRUNC * file.is_emptied, 0o666)
    except OSError as error:
        raise Refused(f"Cannot write the job's output to {_show(path)}: {error.strerror}.") from None
    os.set_blocking(opened, True)
    what = "errors go" if file.descriptors == [2] else "output goes"
    os.write(2, f"The job's {what} to {_show(path)}.\n".encode())
    return opened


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
    except Refused as refusal:
        return refusal.failure.detail
    return None


def _find_user(account: str, unix_user: str) -> pwd.struct_passwd:
    fix = f"An administrator can map it with `tycoon account set {account} --unix-user USER`."
    try:
        user = pwd.getpwnam(unix_user)
    except KeyError:
        detail = f"The account {account} needs the Unix user {unix_user!r}, unknown here."
        raise Refused(f"{detail} {fix}", declined=True) from None
    if os.geteuid() not in (0, user.pw_uid):
        detail = f"This host's agent is not root, so it cannot run jobs as {unix_user}."
        raise Refused(f"{detail} {fix}", declined=True)
    return user


def _unpack_script(program: Program, folder: bytes, user: pwd.struct_passwd) -> list[bytes]:
    """Returns the words that run it."""
    script, path = program.script or b"", os.path.join(folder, os.path.basename(program.argv[0]) or b"script")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o500), "wb") as file:
        file.write(script)
        os.fchown(file.fileno(), user.pw_uid, -1)
    os.chmod(folder, 0o711)
    # The #! line is read here as the kernel would, because temporary folders are often mounted noexec.
    interpreter = script[2:].partition(b"\n")[0].strip().split(None, 1) if script.startswith(b"#!") else []
    return [*(interpreter or [b"/bin/sh"]), path]


def _unpack_helpers(helpers: dict[bytes, bytes], script_folder: bytes) -> bytes:
    os.mkdir(folder := os.path.join(script_folder, b".helpers"))
    os.chmod(folder, 0o755)
    for name, text in helpers.items():
        with open(path := os.path.join(folder, name), "xb") as file:
            file.write(text)
            os.fchmod(file.fileno(), 0o555)
        if not os.access(path, os.X_OK):
            raise Refused(f"This host's /tmp is mounted noexec, so it has no {name.decode()}.", declined=True)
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
