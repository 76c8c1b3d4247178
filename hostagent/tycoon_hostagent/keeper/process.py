"""The keeper's loop: launches jobs, reaps them, and holds each exit until it is released.

Whenever no agent is connected, exits are also on disk and no job is left stopped. The keeper ends once it
has neither an agent nor a running job; the next one takes over from that file.
"""

import contextlib
import ctypes
import errno
import os
import resource
import selectors
import shutil
import signal
import socket
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec

from tycoon_core import timeslice
from tycoon_core.files import Document, read_document, write_document
from tycoon_hostagent import logfile, procfs
from tycoon_hostagent.keeper import protocol
from tycoon_hostagent.keeper.batch import Batch
from tycoon_hostagent.keeper.copier import Copier
from tycoon_hostagent.keeper.inlet import Inlet
from tycoon_hostagent.keeper.kept_job import KeptJob
from tycoon_hostagent.keeper.protocol import Exit, Failure, Fate
from tycoon_hostagent.keeper.spare import Spare, failure_of

_PR_SET_CHILD_SUBREAPER = 36
_HANDOVER = Path("keeper.json")
_SCRIPT_LINK = "script-{}"
"""Points at a job's script folder, so that the next keeper can clear up after one that was killed."""
_DISK_RETRY_S = 1
_FIRST_AGENT_S = 30
_decode_answer = msgspec.msgpack.Decoder(int | Failure).decode


class Handover(Document, tag="tycoon.keeper.v1"):
    """`lineage` is passed on only by a keeper that ended in good order."""

    lineage: str | None
    fates: list[Fate]


class Keeper:
    def __init__(self, listener: socket.socket) -> None:
        earlier = read_document(_HANDOVER, Handover) if _HANDOVER.exists() else Handover(None, [])
        self._lineage = earlier.lineage or os.urandom(8).hex()
        self._jobs = {
            fate.job: KeptJob(msgspec.structs.replace(fate, drained=True, stalled=False))
            for fate in earlier.fates
        }
        for draft in Path().glob(f".{_HANDOVER}.*"):
            draft.unlink()
        for link in Path().glob(_SCRIPT_LINK.format("*")):
            _remove_script(str(link.readlink()))
            link.unlink()
        self._taken_over = self._save(last=False)
        """Until then the file still passes the lineage on, which a launch would make untrue."""
        self._spares: dict[str, Spare] = {}
        self._parents: set[int] = set()
        self._running: dict[int, KeptJob] = {}
        self._agent: socket.socket | None = None
        self._unsaved = False
        self._listener = listener
        self._selector = selectors.DefaultSelector()
        self._copier = Copier(self._selector, self._tell)
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        self._wakeups, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._wakeups, selectors.EVENT_READ, self._reap)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self) -> None:
        self._step(_FIRST_AGENT_S)
        while True:
            if self._agent is None:
                idle = all(job.fate.exit and not job.pipes for job in self._jobs.values())
                if (idle or self._unsaved) and self._save(last=idle) and idle:
                    return
            self._step(_DISK_RETRY_S if self._copier.stalled or self._unsaved else None)

    def _step(self, timeout_s: float | None) -> None:
        for key, _ in self._selector.select(timeout_s):
            if self._selector.get_map().get(key.fd) is key:  # An earlier handler may have closed it.
                key.data()
        self._copier.retry()

    def _save(self, *, last: bool) -> bool:
        ended = [job.fate for job in self._jobs.values() if job.fate.exit]
        try:
            write_document(_HANDOVER, Handover(self._lineage if last else None, ended))
        except OSError:
            self._unsaved = _HANDOVER.absolute().parent.exists()
            return not self._unsaved  # With the folder deleted, nobody will ever ask.
        self._unsaved = False
        return True

    def _accept(self) -> None:
        agent, _ = self._listener.accept()
        self._lose_agent()
        self._agent, self._unsaved = agent, False
        self._selector.register(
            agent, selectors.EVENT_READ, partial(self._read, protocol.Unframer(protocol.ToKeeper))
        )
        fates = [job.fate for job in self._jobs.values()]
        self._tell(
            protocol.Inventory(
                protocol.VERSION, self._lineage, os.getpid(), fates, caps_logs=True, edition=protocol.EDITION
            )
        )

    def _lose_agent(self) -> None:
        if self._agent is None:
            return
        self._selector.unregister(self._agent)
        self._agent.close()
        self._agent, self._unsaved = None, True
        while self._spares:
            spare = self._spares.popitem()[1]
            _thaw(spare.thaw_files)
            spare.dismiss()
        for job in self._jobs.values():
            _thaw(job.thaw_files)
        if any(job.signalled for job in self._jobs.values()):
            procfs.signal_all(procfs.descend(procfs.children(os.getpid())), signal.SIGCONT)

    def _tell(self, message: protocol.FromKeeper) -> None:
        if self._agent is None:
            self._unsaved |= isinstance(message, Fate)
            return
        with contextlib.suppress(ConnectionError):  # The next read sees that the agent is gone.
            self._agent.sendall(protocol.frame(message))

    def _read(self, unframer: protocol.Unframer) -> None:
        assert self._agent
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._agent.recv(1 << 18)
        if not data:
            self._lose_agent()
        for message in unframer.feed(data):
            match message:
                case protocol.Launch() if message.job not in self._jobs:
                    self._launch(message)
                case protocol.Prepare():
                    with contextlib.suppress(OSError):  # The launch tries again, and can report the cause.
                        self._spares[message.slot] = Spare(message, early=True)
                case protocol.Watch() if job := self._jobs.get(message.job):
                    self._copier.watch(job, message.size)
                case protocol.Feed() if (job := self._jobs.get(message.job)) and job.inlet:
                    job.inlet.feed(message)
                    self._note_hunger(job)
                case protocol.Abandon() if (job := self._jobs.get(message.job)) and job.inlet:
                    job.inlet.abandon()
                    self._note_hunger(job)
                case protocol.Release() if job := self._jobs.pop(message.job, None):
                    if job.inlet:
                        job.inlet.close()
                    for pipe in list(job.pipes):
                        self._copier.close(job, pipe)

    def _launch(self, launch: protocol.Launch) -> None:
        log = logfile.Writer(launch.log_path, launch.max_log_bytes)
        job = KeptJob(Fate(launch.job, 0), log, thaw_files=launch.place.thaw_files)
        job.signalled = not launch.place.entry_files or (launch.pausable and not job.thaw_files)
        self._jobs[launch.job] = job
        spare = self._spares.pop(launch.place.slot, None)
        try:
            self._taken_over = self._taken_over or self._save(last=False)
            if not self._taken_over:
                raise OSError(errno.ENOSPC, f"Cannot write {_HANDOVER}")
            spare = spare or Spare(launch.place, early=False)
            if launch.has_script:
                job.script_folder = tempfile.mkdtemp(prefix="tycoon-job-", dir="/tmp")
                os.symlink(job.script_folder, _SCRIPT_LINK.format(launch.job))
            if launch.is_fed:
                job.inlet = Inlet(launch.window, self._selector, partial(self._note_fed, job))
            if launch.window and job.inlet:
                job.pipes.add(os.dup(job.inlet.descriptor))
            spare.launch(launch.program, job.script_folder, job.inlet.jobs_end if job.inlet else None)
        except OSError as error:
            if spare:
                spare.dismiss()
            while job.pipes:
                os.close(job.pipes.pop())
            job.fate.failure, job.fate.drained = failure_of(error), True
            self._end(job, 127, 0)
            return
        finally:
            if job.inlet:
                os.close(job.inlet.jobs_end)
            log.start_afresh()
        if launch.follower_logs:
            job.batch = Batch(launch, spare.orders, log)
        else:
            os.close(spare.orders)
        for terminal in job.pipes:
            self._copier.listen(job, terminal, logfile.STDOUT)
        job.control, job.pipes = spare.control, job.pipes | {spare.stdout, spare.stderr}
        self._parents.add(spare.pid)
        self._selector.register(spare.control, selectors.EVENT_READ, partial(self._learn_start, job))
        self._copier.listen(job, spare.stdout, logfile.STDOUT)
        self._copier.listen(job, spare.stderr, logfile.STDERR)

    def _learn_start(self, job: KeptJob) -> None:
        if job.control is None:
            return
        try:
            answer = os.read(job.control, 65536)
        except BlockingIOError:
            return
        except ConnectionError:
            answer = b""
        self._selector.unregister(job.control)
        os.close(job.control)
        job.control = None
        result = _decode_answer(answer) if answer else Failure("The process that was to start it was killed.")
        if job.batch:
            result = (not answer and job.batch.orphan()) or result
            job.log = job.batch.log()
            job.fate.clipped = job.log.dropped_bytes > 0
            job.fate.done, job.batch = job.batch.close([each.log for each in self._copier.stalled]), None
        if isinstance(result, Failure):
            result.declined &= not job.fate.done  # To decline is to say that nothing has run.
            job.fate.failure = result
            self._end(job, 127, 0)
        else:
            job.fate.pid, job.fate.started, self._running[result] = result, True, job
            self._tell(job.fate)

    def _note_fed(self, job: KeptJob, fed: protocol.Fed) -> None:
        job.fate.fed = fed
        self._tell(job.fate)

    def _note_hunger(self, job: KeptJob) -> None:
        if job.inlet and job.inlet.has_starved and not (job.fate.starved or job.fate.exit):
            job.fate.starved = True
            self._tell(job.fate)

    def _reap(self) -> None:
        os.read(self._wakeups, 4096)
        with contextlib.suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status, usage = child
                if os.WIFSTOPPED(status):
                    # A job may stop its parent, and would then never be seen to end.
                    if pid in self._parents:
                        os.kill(pid, signal.SIGCONT)
                    continue
                self._parents.discard(pid)
                if pid not in self._running:  # A quick job can end before its spare's answer is read.
                    for launching in self._jobs.values():
                        self._learn_start(launching)
                if job := self._running.pop(pid, None):
                    self._end(
                        job, os.waitstatus_to_exitcode(status), round((usage.ru_utime + usage.ru_stime) * 1e9)
                    )
                for slot in [slot for slot, spare in self._spares.items() if spare.pid == pid]:
                    self._spares.pop(slot).dismiss()

    def _end(self, job: KeptJob, code: int, cpu_ns: int) -> None:
        self._note_hunger(job)
        job.fate.exit = Exit(code, cpu_ns, time.monotonic())
        self._copier.allow_last_words(job)
        self._tell(job.fate)
        if job.script_folder:
            _remove_script(job.script_folder)
            Path(_SCRIPT_LINK.format(job.fate.job)).unlink(missing_ok=True)


def _remove_script(folder: str) -> None:
    """After a reboot or a clean-up of /tmp, anyone may have made a folder of that name."""
    with contextlib.suppress(OSError):
        if os.lstat(folder).st_uid == os.geteuid():
            shutil.rmtree(folder, ignore_errors=True)


def _thaw(files: dict[str, str]) -> None:
    for path, word in files.items():
        with contextlib.suppress(OSError):  # The slot may be gone.
            Path(path).write_text(word)


def main(listener_fd: int) -> None:
    """Run in the agent's state folder, on a socket that the agent has bound and connected to."""
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("cannot become a subreaper")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    timeslice.shorten()
    Keeper(socket.socket(fileno=listener_fd)).run()
