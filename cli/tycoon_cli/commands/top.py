"""top: the live market in a terminal, with keys that change a bid."""

import argparse
import contextlib
import os
import sys
import time

from rich.console import Console
from rich.text import Text

from tycoon.operations import Operations
from tycoon.transport import Transport
from tycoon_cli import display
from tycoon_cli.top import screen
from tycoon_cli.top.board import Board
from tycoon_cli.top.panels import Look
from tycoon_cli.top.terminal import Terminal
from tycoon_cli.top.watcher import Watcher
from tycoon_core.market import URGENCIES, Urgency

_FRAME_S = 0.1
_NOTE_S = 5
_SNAPSHOT_WIDTH = 140
_FAR = 1 << 30
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_FAR, "g": -_FAR, "end": _FAR, "G": _FAR}
_PAGES = {"page up": -1, "page down": 1}
_TURNS = {"\t": 1, "back tab": -1}
_BIDS: dict[str, int | Urgency] = {
    "+": 1,
    "=": 1,
    "-": -1,
    **{str(key): urgency for key, urgency in enumerate(URGENCIES, 1)},
}


def top_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="everyone's jobs")
    parser.add_argument("--once", action="store_true", help="print it once, as happens without a terminal")
    display.add_json(parser)


def top(args: argparse.Namespace) -> int:
    is_live = (
        os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb" and not (args.once or args.json)
    )
    with contextlib.closing(Transport()) as transport:
        watcher = Watcher(Operations(None, args.account), transport, everyone=args.all)
        watcher.load()
        if is_live:
            return _watch(watcher)
    board = watcher.board
    if args.json:
        hosts = [{"host": host.info, "holders": host.holders} for host in board.hosts.values()]
        display.print_json({"overview": board.overview, "hosts": hosts, "jobs": board.listed()})
    else:
        _print(board)
    return 0


def _shades(console: Console) -> str:
    return "█▓▒·" if console.encoding.startswith("utf") else "#=+."


def _print(board: Board) -> None:
    console = Console(highlight=False, markup=False)
    lines = screen.snapshot(board, Look(console.width if os.isatty(1) else _SNAPSHOT_WIDTH, _shades(console)))
    if os.isatty(1):
        console.print(Text("\n").join(lines), no_wrap=True, overflow="crop")
    else:
        text = "".join(f"{line.plain.rstrip()}\n" for line in lines)
        sys.stdout.buffer.write(text.encode(console.encoding, "replace"))


def _watch(watcher: Watcher) -> int:
    board, note, noted_at = watcher.board, "", 0.0
    with Terminal() as terminal:
        watcher.on_change = terminal.wake
        watcher.start()
        while not terminal.ended_by:
            if watcher.failure:
                raise watcher.failure
            if board.note != note:
                note, noted_at = board.note, time.monotonic()
            elif time.monotonic() - noted_at > _NOTE_S:
                board.note = ""
            width, height = terminal.size()
            with watcher.lock:
                lines = screen.frame(board, Look(width, _shades(terminal.console)), height)
            terminal.draw(lines)
            for key in terminal.wait(_FRAME_S, for_news=False) or terminal.wait(1):
                if key in ("q", "Q"):
                    return 0
                with watcher.lock:
                    _press(watcher, key, height)
    return 128 + terminal.ended_by


def _press(watcher: Watcher, key: str, height: int) -> None:
    board = watcher.board
    board.note = ""
    if key in _BIDS and board.view == "jobs" and (job := board.selected()):
        watcher.wish(job, _BIDS[key])
        return
    if key == "a":
        board.everyone = not board.everyone
    elif key in _TURNS:
        board.turn(_TURNS[key])
    elif lines := _MOVES.get(key) or _PAGES.get(key, 0) * max(1, height // 3):
        board.move(lines)
    watcher.look_again()
