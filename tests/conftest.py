"""Fixtures: real clusters, each of which must pass its audit and leave nothing behind."""

import os
import signal

import pytest

from harness import running_cluster
from tycoon_cli.cluster import redis_server


def pytest_configure():
    # aiohttp reads every public CA as it is imported, a sixth of a service's start. Only fetching needs them.
    if redis_server.find():
        os.environ["SSL_CERT_FILE"] = os.devnull


def pytest_collection_modifyitems(items):
    """Files with a test that asks for more time go first, so that no worker is left to finish one alone."""
    long = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Under nohup or in a script's background these are ignored, and commands would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="session")
def shared_cluster():
    """One core, for tests that neither stop services nor leave jobs running."""
    with running_cluster("--cpus", "1") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_all()
    assert shared_cluster.client().audit().problems == []


@pytest.fixture
def market(cluster):
    """The administrator's client."""
    return cluster.client()


@pytest.fixture
def own_cluster():
    """For tests that kill things."""
    with running_cluster("--cpus", "1") as cluster:
        yield cluster
