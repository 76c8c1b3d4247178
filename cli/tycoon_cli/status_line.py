"""The line on stderr that shows that a silent command is at work. Whatever else is written erases it first.

A timer's signal draws it, since a thread could hold a lock while the command forks. It imports nothing of
weight, so that it also covers the time that a command takes to load.
"""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, cast

from tycoon_cli.foreground import is_in_foreground

_TICK_S = 0.1
_FRAMES = "|/-\\"
_ERASE = "\x1b[K"
_NOT_WITH = {"--json", "-", "/dev/stdin"}
"""The last two have the command read what is typed, which the line would erase."""


class _Line:
    def __init__(self) -> None:
        self.text, self.began, self.is_drawn = "", time.monotonic(), False

    def show(self, text: str) -> None:
        import signal

        if bool(text) != bool(self.text):
            signal.setitimer(signal.ITIMER_REAL, _TICK_S * bool(text), _TICK_S)
        self.text = text
        if self.is_drawn and not text:
            self._write("")

    def draw(self, *_: object) -> None:
        if self.text:
            waited_s = time.monotonic() - self.began
            frame = _FRAMES[int(waited_s / _TICK_S) % len(_FRAMES)]
            self._write(f"{frame} {self.text}" + f" ({waited_s:,.0f} s)" * (waited_s >= 2))

    def _write(self, line: str) -> None:
        self.is_drawn = bool(line)
        with contextlib.suppress(OSError):  # The terminal has hung up.
            if is_in_foreground(2):
                columns = os.get_terminal_size(2).columns or 80
                os.write(2, f"\r{line[: columns - 1]}{_ERASE}\r".encode(errors="replace"))


class _Erasing:
    """A stream that clears the line as soon as anything reaches for a way to write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        if name in ("write", "writelines", "buffer"):
            clear()
        return getattr(self._stream, name)


_line: _Line | None = None


@contextlib.contextmanager
def shown(command: str, words: Sequence[str]) -> Iterator[None]:
    """Until the command's first output. Not if stdout is a pipe, whose reader may draw on the same screen."""
    global _line  # noqa: PLW0603
    is_watched = os.isatty(2) and os.environ.get("TERM") != "dumb" and not stat.S_ISFIFO(os.fstat(1).st_mode)
    if not is_watched or _NOT_WITH & {word.rpartition("=")[2] for word in words}:
        yield
        return
    import signal

    _line = _Line()
    signal.signal(signal.SIGALRM, _line.draw)
    with (
        contextlib.redirect_stdout(cast(TextIO, _Erasing(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, _Erasing(sys.stderr))),
    ):
        try:
            say(f"tycoon {command}")
            yield
        finally:
            clear()
            _line = None


def say(text: str) -> bool:
    """Show this until the next output. Returns whether there is a line to show it on."""
    if _line:
        _line.show(text)
    return _line is not None


def clear() -> None:
    """For whatever writes to the terminal without `sys.stdout` or `sys.stderr`, or hands it on."""
    say("")
