"""dashboard: open the broker's page, signed in.

The token travels in the link's fragment, which a browser sends to nobody, and reaches the browser in a
private file, since any user can read a command line.
"""

import argparse
import contextlib
import html
import os
import sys
import threading
import webbrowser
from urllib.parse import urlsplit

from tycoon import amounts
from tycoon.operations import Operations
from tycoon.transport import Transport
from tycoon_cli import arguments, display
from tycoon_core import routes, tls
from tycoon_core.errors import InvalidInput
from tycoon_core.files import write_private
from tycoon_core.tokens import BROKER


def dashboard_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--link", action="store_true", help="print the link, and open no browser")
    add("--life", default="12h", metavar="DURATION", help="how long it stays signed in (default: 12h)")
    add(
        "--port",
        type=arguments.whole("port"),
        default=0,
        metavar="P",
        help="away from the head: where on this machine the page is (default: a free port)",
    )


def dashboard(args: argparse.Namespace) -> None:
    if args.port > 65535:
        raise InvalidInput(f"A port is at most 65535, not {args.port}.")
    operations = Operations(None, args.account)
    session, life_s = operations.session, amounts.seconds(args.life)
    with contextlib.closing(Transport(operations.own_ports())) as transport:
        # It finds the leader and the cluster's time, and a refusal is told here rather than in the page.
        transport.run(session.call(BROKER, routes.OVERVIEW))
    page = f"{routes.DASHBOARD_PATH}#token={session.token(routes.DASHBOARD_AUDIENCE, life_s)}"
    if not tls.is_secure(url := session.candidates(BROKER)[0]):
        _show(url + page, operations, args)
        return
    from tycoon_cli import tunnel  # Slow to import, and not needed at the head.

    def on_listening(own_url: str) -> None:
        _show(own_url + page, operations, args)
        display.note(f"The page reaches {url} through this command. Leave it running; Ctrl-C ends it.")

    tunnel.serve(operations, args.port, on_listening)


def _show(link: str, operations: Operations, args: argparse.Namespace) -> None:
    has_screen = sys.platform == "darwin" or any(
        map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
    )
    if args.link or not has_screen:
        _print(link)
        return
    file = operations.home.path / f"dashboard-{operations.session.name}.html"
    write_private(file, f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">\n'.encode())

    def launch() -> None:
        if not webbrowser.open(file.as_uri()):
            _print(link)

    display.note("Opening the dashboard. If the browser cannot read the file, use `tycoon dashboard --link`.")
    threading.Thread(target=launch).start()  # Some browsers return only when they are closed.


def _print(link: str) -> None:
    print(link, flush=True)
    display.note("Whoever has this link can read your jobs' output and change their bids.")
    if "SSH_CONNECTION" in os.environ:
        port = urlsplit(link).port
        display.note(f"To open it on your own machine, connect with `ssh -L {port}:127.0.0.1:{port} ...`.")
