"""The terminal, for as long as `tycoon top` has it. However that ends, it is left as it was found."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console
from rich.text import Text

from tycoon_cli import status_line
from tycoon_cli.foreground import is_in_foreground

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SIGNALS = (*_ENDINGS, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)
# The other screen, no cursor, no wrapping, and marks around what is pasted.
_TAKE = "\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?2004h"
_GIVE_BACK = "\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l"
_PASTE, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
_KEY = re.compile(
    rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|\x1b(?=\x1b)|\x1b[^\[O]|[^\x1b]|\x1b(?=\[[0-?]*[ -/]*[^ -~])", re.DOTALL
)
_NAMES = {
    **dict.fromkeys((b"\x1b[A", b"\x1bOA"), "up"),
    **dict.fromkeys((b"\x1b[B", b"\x1bOB"), "down"),
    **dict.fromkeys((b"\x1b[H", b"\x1bOH", b"\x1b[1~", b"\x1b[7~"), "home"),
    **dict.fromkeys((b"\x1b[F", b"\x1bOF", b"\x1b[4~", b"\x1b[8~"), "end"),
    b"\x1b[5~": "page up",
    b"\x1b[6~": "page down",
    b"\x1b[Z": "back tab",
}


class Keys:
    """Splits input into keys. A part of a sequence, or pasted text, must never pass for a key that bids."""

    def __init__(self) -> None:
        self._unread, self._is_pasting = b"", False

    def feed(self, data: bytes) -> list[str]:
        data, keys, at = self._unread + data, [], 0
        while found := _KEY.match(data, at):
            key, at = found[0], found.end()
            if key in (_PASTE, _PASTE_END):
                self._is_pasting = key == _PASTE
            elif not self._is_pasting:
                keys.append(_NAMES.get(key) or key.decode("latin-1"))
        self._unread = data[at:]
        return keys


class Terminal:
    """`ended_by` is the signal that has asked it to end, or SIGHUP once there is no terminal."""

    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, force_terminal=True)
        self.ended_by = 0
        self._keys = Keys()
        self._mode: list[Any] | None = None
        self._drawn: list[Text] = []
        self._news, self._tell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def __enter__(self) -> Self:
        status_line.clear()
        signal.set_wakeup_fd(self._tell, warn_on_full_buffer=False)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._tell, b"\0")

    def size(self) -> tuple[int, int]:
        with contextlib.suppress(OSError):
            columns, lines = os.get_terminal_size(1)
            return columns or 80, lines or 24
        return 80, 24

    def draw(self, lines: Sequence[Text]) -> None:
        """Only the lines that have changed."""
        try:
            if self._mode is None and not self._take():
                return
            self.console.size = self.size()
            changed = [(at, line) for at, line in enumerate(lines) if self._drawn[at : at + 1] != [line]]
            self._write("".join(f"\x1b[{at + 1};1H\x1b[2K{self._coloured(line)}" for at, line in changed))
            self._drawn = list(lines)
        except (OSError, termios.error):
            self.ended_by = signal.SIGHUP

    def _coloured(self, line: Text) -> str:
        with self.console.capture() as captured:
            self.console.print(line, end="", soft_wrap=True)
        return captured.get()

    def wait(self, timeout_s: float, *, for_news: bool = True) -> list[str]:
        """Return the keys that were pressed, as soon as there is one, a signal or a `wake`."""
        watched = [self._news] * for_news + [0] * (self._mode is not None)
        ready = select.select(watched, [], [], timeout_s)[0]
        if self._news in ready:
            for number in os.read(self._news, 4096):
                self._on_signal(number)
        if 0 not in ready or self._mode is None or self.ended_by:
            return []
        with contextlib.suppress(OSError):
            if select.select([0], [], [], 0)[0] == []:  # A stop has dropped what was typed.
                return []
            if data := os.read(0, 4096):
                return self._keys.feed(data)
        self.ended_by = signal.SIGHUP
        return []

    def _on_signal(self, number: int) -> None:
        if number in _ENDINGS:
            self.ended_by = number
        elif number == signal.SIGTSTP:
            self._give_back()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
        elif number == signal.SIGCONT:  # After SIGSTOP, a shell has had the terminal meanwhile.
            self._give_back()
        elif number == signal.SIGWINCH:
            self._drawn = []

    def _take(self) -> bool:
        if not is_in_foreground():
            return False
        self._mode, self._drawn = termios.tcgetattr(0), []
        tty.setcbreak(0)
        self._write(_TAKE)
        return True

    def _give_back(self) -> None:
        mode, self._mode = self._mode, None
        if mode is not None and is_in_foreground():
            with contextlib.suppress(OSError, termios.error):
                termios.tcsetattr(0, termios.TCSAFLUSH, mode)
                self._write(_GIVE_BACK)

    def _write(self, text: str) -> None:
        data = text.encode(sys.stdout.encoding, "replace")
        while data:
            data = data[os.write(1, data) :]
