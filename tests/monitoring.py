"""Reads a service's metrics, readiness and log."""

import json
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from harness import eventually
from tycoon.home import Home
from tycoon_cli.cluster import processes, settings

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(cluster, service, path):
    """Without a key."""
    try:
        reply = _direct.open(settings.require(Home(cluster.home)).url(service) + path, timeout=30)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode()


def figures(cluster, service):
    families = text_string_to_metric_families(get(cluster, service, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def figure_comes(cluster, service, value, *key):
    eventually(lambda: figures(cluster, service).get(key) == value, every_s=0.25)


def failing(cluster, service):
    status, body = get(cluster, service, "/readyz")
    failed = {name for name, passed in json.loads(body)["checks"].items() if not passed}
    assert (status, json.loads(body)["ready"]) == ((503, False) if failed else (200, True))
    return failed


def logged(cluster, service, **wanted):
    lines = map(json.loads, processes.log_path(Home(cluster.home), service).read_text().split("\n")[:-1])
    return [line for line in lines if wanted.items() <= line.items()]
