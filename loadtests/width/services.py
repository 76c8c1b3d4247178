"""The services' own start, on the cluster's data. Each case leaves things as the next one needs them."""

import time
from functools import partial

from harness import eventually
from tycoon_cli.cluster import settings
from width.commands import on_terminal
from width.scene import KEYS
from width.timing import timed

_TELLING_S = 0.005
"""For each host. A stand-in cannot be called to a new leader, so the old one must have told it first."""


def cases(scene):
    """While the hosts are there."""
    cluster, standby, market = scene.cluster, scene.cluster.guest(), scene.market
    at_head, redis_url = partial(on_terminal, cluster.env), f"unix://{cluster.home / settings.REDIS_SOCKET}"

    def take_over(service, use):
        use()  # The client learns of the standby.
        return timed(lambda: (cluster.kill(service), use()))

    def are_hosts_up():
        return sum(host.state != "down" for host in market.hosts()) > scene.host_count

    hosts_return = partial(timed, eventually, are_hosts_up, 60, 0.2)
    words = ("standby", cluster.home / KEYS, "--redis", redis_url, "--port", "0")
    transfer, bid = partial(market.transfer, scene.other, 1), partial(market.set_bid, scene.waiting, 0)
    yield "tycoon standby", partial(on_terminal, standby.env, *words)
    try:
        time.sleep(2 + _TELLING_S * scene.host_count)
        yield "takeover of the bank, to a transfer", partial(take_over, "bank", transfer)
        yield "takeover of the broker, to a bid", partial(take_over, "broker", bid)
        yield "takeover, from that bid until all hosts are back", hosts_return
        standby.cli("down")
        yield "tycoon up, with Redis running", partial(at_head, "up")
        yield "tycoon down --keep-jobs", partial(at_head, "down", "--keep-jobs")
        yield "tycoon up, with nothing running", partial(at_head, "up")
        yield "tycoon up, from its end until all hosts are back", hosts_return
    finally:
        standby.cli("down")
        cluster.revive()


def without_hosts(cluster):
    at_head, backup = partial(on_terminal, cluster.env), cluster.home / "whole.zip"
    yield "tycoon backup", partial(at_head, "backup", backup)
    yield "tycoon down", partial(at_head, "down")
    yield "tycoon restore", partial(at_head, "restore", backup, "--force")
