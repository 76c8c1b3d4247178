"""up, down and status: the cluster on this machine."""

import argparse

from tycoon import Client
from tycoon.home import Home
from tycoon_cli import display
from tycoon_cli.cluster import lifecycle, processes, redis_server, settings
from tycoon_core.errors import Conflict, TycoonError, Unavailable
from tycoon_core.units import format_cores

_DRIVERS = ("auto", "cgroup-v2", "cgroup-v1", "duty-cycle")


def local_cluster(home: Home) -> settings.Settings:
    if local := settings.load(home):
        return local
    hint = "Someone else runs the one you use: see `tycoon hosts`." if home.addresses_path.exists() else ""
    raise Unavailable(f"No cluster was started in {home.path}.", hint or "Start one with `tycoon up`.")


def up_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, metavar="P", help="the broker's; P+1 and P+2 too; 0 picks free ones"
    )
    parser.add_argument("--cpus", type=int, metavar="N", help="cores to sell (default: all)")
    parser.add_argument("--label", action="append", metavar="K=V", help="describe this host; may be repeated")
    parser.add_argument("--redis", metavar="URL", help="use this server instead of starting one")
    parser.add_argument("--driver", choices=_DRIVERS, help="how shares are enforced (default: the best here)")


def up(args: argparse.Namespace) -> None:
    home = Home()
    labels = args.label and dict(label.partition("=")[::2] for label in args.label)
    local = lifecycle.up(home, lifecycle.Wishes(args.port, args.cpus, labels, args.driver, args.redis))
    with Client(account=local.admin) as client:
        host = next(host for host in client.hosts() if host.name == local.host)
    cores = format_cores(host.cores)
    print(f"Tycoon is up at {local.url('broker')}: {host.name} sells {cores} ({host.driver}).")
    print("Try: tycoon run -- python3 -c 'print(6*7)'")


def down_options(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--force", action="store_true", help="cancel all jobs first")
    jobs.add_argument(
        "--keep-jobs", action="store_true", help="leave jobs running, for the next `up` to adopt"
    )


def down(args: argparse.Namespace) -> None:
    home = Home()
    if (local := settings.load(home)) is None:
        print(f"No cluster was started in {home.path}.")
        return
    running = [service for service in processes.SERVICES if processes.pid_of(home, service)]
    if not args.keep_jobs and (running or args.force):
        try:  # Only a whole cluster knows its jobs and can clear up after them.
            lifecycle.up(home, lifecycle.Wishes())
        except TycoonError as error:
            hint = "`tycoon down --keep-jobs` stops the services regardless."
            raise Unavailable(f"Cannot tell whether jobs are running. {error.detail}", hint) from None
        if args.force:
            if count := lifecycle.cancel_jobs(home, local):
                print(f"Cancelled {count} job{'s' * (count > 1)}.")
        elif jobs := lifecycle.running_jobs(home, local):
            ids = ", ".join(str(job.id) for job in jobs[:10]) + " and more" * (len(jobs) > 10)
            raise Conflict(
                f"Jobs are still running: {ids}.",
                "Use --force to cancel them, or --keep-jobs to leave them running.",
            )
    lifecycle.down(home)
    print("Tycoon is down. Accounts and job records are kept for the next `tycoon up`.")


def services(home: Home, local: settings.Settings) -> list[dict[str, int | str | None]]:
    rows: list[dict[str, int | str | None]] = []
    for name in processes.SERVICES:
        pid = processes.pid_of(home, name)
        state = "up" if pid else "down"
        if name != "redis":
            url = local.url(name)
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
    rows = services(home, local_cluster(home))
    healthy = all(row["state"] != "down" for row in rows)
    if args.json:
        display.print_json({"home": str(home.path), "services": rows})
    else:
        display.print_table(
            ["SERVICE", "STATE", "PID", "URL"], ([str(cell or "-") for cell in row.values()] for row in rows)
        )
        if not healthy:
            display.note("`tycoon up` starts what is down.")
    return 0 if healthy else 1
