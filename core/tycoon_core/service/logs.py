"""A service's log: one JSON object a line, in ASCII, in a file of bounded size.

No line holds a key, a token, a job's command or its environment.
"""

import contextlib
import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from types import TracebackType

from tycoon_core.service import metrics

MAX_BYTES = 16 << 20
_CHECK_BYTES = 64 << 10
_log = logging.getLogger("tycoon")
_log.addHandler(logging.NullHandler())  # A simulation runs the same code, and has no log.


def event(name: str, message: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Something that an administrator would look for. Its name and its fields' names are stable."""
    if _log.isEnabledFor(level):  # Unlike `Logger.log`, this does not search the stack for its caller.
        _log.handle(
            _log.makeRecord(
                _log.name, level, "", 0, message, (), None, extra={"event": name, "fields": fields}
            )
        )


def trim(path: Path) -> None:
    """Once the file is too large, move its lines to PATH.1. Whoever appends to it need not reopen it."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > MAX_BYTES:
            with contextlib.suppress(OSError):  # On a full disk, the old lines make room.
                shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)


class Lines(logging.Handler):
    """Writes to `descriptor`, which appends to `path`."""

    def __init__(self, service: str, descriptor: int, path: Path) -> None:
        super().__init__()
        self._service, self._descriptor, self._path = service, descriptor, path
        self._unchecked_bytes = _CHECK_BYTES
        self._is_torn = False

    def emit(self, record: logging.LogRecord) -> None:
        metrics.events[name := getattr(record, "event", "exception" if record.exc_info else "note")] += 1
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line = {
            "time": f"{second}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "service": self._service,
            "event": name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = logging.Formatter().formatException(record.exc_info)
        data = b"\n" * self._is_torn + json.dumps(line).encode() + b"\n"
        if self._unchecked_bytes >= _CHECK_BYTES:
            self._unchecked_bytes = 0
            trim(self._path)
        self._unchecked_bytes += len(data)
        with contextlib.suppress(OSError):  # A full disk costs lines, and stops nothing.
            self._is_torn = os.write(self._descriptor, data) < len(data)


def begin(service: str, path: Path) -> None:
    """Have all that this process logs, and its crash, go to stderr as such lines."""

    def crashed(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _log.critical(
            "%s: %s", kind.__name__, error, exc_info=(kind, error, trace), extra={"event": "crashed"}
        )

    logging.basicConfig(level=logging.INFO, handlers=[Lines(service, sys.stderr.fileno(), path)])
    logging.captureWarnings(True)
    sys.excepthook = crashed
