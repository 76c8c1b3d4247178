"""up, down and status: the services on this machine, be it a cluster's head or a host that has joined one."""

import argparse
import contextlib

from tycoon.home import Home
from tycoon_cli import display, status_line
from tycoon_cli.cluster import (
    lifecycle,
    network,
    options,
    processes,
    readiness,
    redis_server,
    settings,
    shutdown,
    systemd,
)
from tycoon_core import heads
from tycoon_core.errors import TycoonError, Unavailable
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.units import format_cores

_ROLE_S = 3


def describe(host: HostInfo) -> str:
    gpus = f" and {len(host.cards)} GPU{'s' * (len(host.cards) > 1)}" * bool(host.cards)
    return f"{host.name} sells {format_cores(host.cores)}{gpus} ({host.driver})."


def up_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=int, metavar="P", help="the broker's; P+1 and P+2 too; 0 picks free ones")
    options.add_host_options(parser, "default: only loopback")
    add("--no-listen", dest="listen", action="store_const", const="", help="go back to loopback alone")
    add("--no-dedicated", dest="dedicated", action="store_const", const="", help="take anyone's jobs again")
    options.add_head_options(parser)


def up(args: argparse.Namespace) -> None:
    home = Home()
    wishes = options.host_wishes(args)._replace(
        redis_url=args.redis or None, host_timeout_s=args.host_timeout
    )
    local = lifecycle.up(home, wishes)
    if local.standby:
        announce_standby(home, local)
        return
    try:
        with readiness.inquiry(home, local) as inquiry:
            hosts = inquiry.hosts()
    except Unavailable as error:
        if not local.joined:
            raise
        print(f"The agent of {local.host} is up.")
        display.note(f"{error.detail} The agent will keep trying.")
        return
    host = next(host for host in hosts if host.name == local.host)
    print(f"Tycoon is up at {local.public_url('broker')}: {describe(host)}")
    if wishes.gpus is None and wishes.visible_gpus not in (None, local.gpus):
        display.note("The earlier choice of cards stands, not CUDA_VISIBLE_DEVICES. Change it with --gpus.")
    if local.joined:
        return
    print("Try: tycoon run -- python3 -c 'print(6*7)'")
    if local.listen:
        print("Add a server with `tycoon invite --host`, and a person with `tycoon invite NAME`.")
    if wishes.listen and not local.advertise and network.is_loopback(wishes.listen):
        display.note(f"{wishes.listen} is on loopback, so other machines cannot reach it.")
    if wishes.listen == "" and len(hosts) > 1:
        display.note("Hosts on other machines are cut off until the next `tycoon up --listen`.")


def announce_standby(home: Home, local: settings.Settings) -> None:
    for row in services(home, local)[1:]:
        print(f"The {row['name']} at {row['url']} {'leads' if row['state'] == 'up' else 'stands by'}.")


def down_options(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--force", action="store_true", help="stop this machine's jobs first")
    jobs.add_argument(
        "--keep-jobs", action="store_true", help="leave jobs running, for the next `up` to adopt"
    )


def down(args: argparse.Namespace) -> None:
    home = Home()
    if (local := settings.load(home)) is None:
        print(f"No cluster was started in {home.path}.")
        return
    minds_jobs = not args.keep_jobs and (args.force or processes.running(home))
    if minds_jobs and (count := shutdown.clear(home, local, force=args.force)):
        print(f"Stopped {count} job{'s' * (count > 1)}.")
    status_line.say("Stopping the services")
    lifecycle.down(home)
    if local.joined:
        print(f"The host {local.host} is down. `tycoon up` brings it back into the cluster.")
    elif local.standby:
        print("This standby is down. `tycoon up` brings it back.")
    else:
        print("Tycoon is down. Accounts and job records are kept for the next `tycoon up`.")
    if systemd.installed(home):
        display.note("systemd starts it again at the next boot, unless you run `tycoon systemd --uninstall`.")


def services(home: Home, local: settings.Settings) -> list[dict[str, int | str | None]]:
    rows: list[dict[str, int | str | None]] = []
    for name in dict.fromkeys(local.services if local.joined else ("redis", *local.services)):
        pid = processes.pid_of(home, name)
        state = "up" if pid else "down"
        if pid and name in heads.SERVICES:
            with contextlib.suppress(TycoonError), readiness.inquiry(home, local) as inquiry:
                state = inquiry.role(name, _ROLE_S)
        if name != "redis":
            url = local.public_url(name)
        elif local.redis_url:
            url, state = redis_server.without_secrets(local.redis_url), "external"
        else:
            url = f"unix://{home.path / settings.REDIS_SOCKET}"
        rows.append({"name": name, "state": state, "pid": pid, "url": url})
    return rows


def status_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def status(args: argparse.Namespace) -> int:
    home = Home()
    local, units = settings.require(home), systemd.installed(home)
    rows = services(home, local)
    if local.redis_url and not redis_server.answers(local.redis_url):
        rows[0]["state"] = "down"
    healthy = all(row["state"] != "down" for row in rows)
    if args.json:
        about = {
            "host": local.host,
            "broker": local.public_url("broker"),
            "ca": local.ca and str(home.ca_path),
        }
        display.print_json(
            {"home": str(home.path), "services": rows, **about, "systemd": units and units.target}
        )
    else:
        display.print_table(
            ["SERVICE", "STATE", "PID", "URL"], ([str(cell or "-") for cell in row.values()] for row in rows)
        )
        if local.joined:
            display.note(f"This is the host {local.host} of the cluster at {local.url('broker')}.")
        if units:
            display.note(f"systemd runs these, as {units.target}.")
        if not healthy:
            display.note("`tycoon up` starts what is down.")
    return 0 if healthy else 1
