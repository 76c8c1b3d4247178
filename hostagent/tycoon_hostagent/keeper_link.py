"""The agent's end of the keeper's socket. It finds the running keeper, or starts one."""

import asyncio
import contextlib
import os
import resource
import select
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from tycoon_core.errors import InvalidInput
from tycoon_hostagent.keeper import protocol

_EXIT_WAIT_S = 2


class KeeperLink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: asyncio.StreamWriter | None = None
        self._pid: int | None = None
        # The agent holds a connection for each reader of a log. Jobs get the limit that it was started with.
        self._job_files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._parting = asyncio.Lock()

    @property
    def connected(self) -> bool:
        return self._writer is not None and not self._writer.is_closing()

    def send(self, message: protocol.ToKeeper) -> None:
        """Without a keeper the message is dropped: the next inventory shows what is left to do."""
        if self._writer and self.connected:
            self._writer.write(protocol.frame(message))

    async def messages(self) -> AsyncIterator[protocol.FromKeeper]:
        """An Inventory and then events; and the same again from a new keeper if this one dies."""
        while True:
            connection, child = self._connect()
            reader, writer = await asyncio.open_unix_connection(sock=connection)
            unframer, greeted = protocol.Unframer(protocol.FromKeeper), False
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    for message in unframer.feed(data):
                        if isinstance(message, protocol.Inventory):
                            _check_version(message)
                            self._writer, self._pid, greeted = writer, message.pid, True
                        yield message
            self._writer = None
            writer.close()
            async with self._parting:  # A keeper that is reached again before it has ended stays.
                pass
            if child is not None and await asyncio.to_thread(child.wait) != 0 and not greeted:
                raise ChildProcessError("The job keeper could not start; its error is above.")

    def _connect(self) -> tuple[socket.socket, subprocess.Popen[bytes] | None]:
        # A socket's path is limited to 107 bytes, so it is reached through the open folder.
        folder = os.open(self._folder, os.O_PATH)
        path, connection = f"/proc/self/fd/{folder}/{protocol.SOCKET_NAME}", socket.socket(socket.AF_UNIX)
        try:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                connection.connect(path)
                return connection, None
            Path(path).unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(path)
                listener.listen()
                connection.connect(path)
                words = map(str, (listener.fileno(), self._job_files))
                return connection, subprocess.Popen(
                    [sys.executable, "-P", "-m", "tycoon_hostagent.keeper", *words],
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
        finally:
            os.close(folder)

    async def close(self, *, expect_exit: bool) -> None:
        """With no job to hold, the keeper ends when the agent hangs up. `messages` then starts another."""
        if (writer := self._writer) is None or self._pid is None:
            return
        async with self._parting:
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(self._pid), "rb") as keeper:
                writer.close()
                if expect_exit:
                    (ending := select.poll()).register(keeper, select.POLLIN)
                    await asyncio.to_thread(ending.poll, _EXIT_WAIT_S * 1000)


def _check_version(inventory: protocol.Inventory) -> None:
    if inventory.version != protocol.VERSION:
        raise InvalidInput(
            f"The running job keeper speaks version {inventory.version}, and this agent {protocol.VERSION}.",
            "Run the Tycoon that started it until its jobs have ended.",
            code="bad_format",
        )
