"""A quote takes account of a spread, as placement does."""

import pytest

from lab import Lab
from tycoon_broker import quotes
from tycoon_core.errors import TycoonError
from tycoon_core.messages.specs import Wants


@pytest.fixture
def lab():
    lab = Lab()
    for name, labels in {"a": {}, "b": {"rack": "x"}, "c": {"rack": "x"}, "d": {"rack": "y"}}.items():
        lab.connect(name, cores=4, labels=labels)
    return lab


def quote(lab, **wants):
    return quotes.quote(lab.life, lab.broker, "ada", Wants(**wants))[1]


@pytest.mark.parametrize(("spread", "at_once"), [("", 12), ("rack", 2), ("rack=3", 6), ("host", 4)])
def test_array_is_quoted_the_tasks_that_its_spread_lets_run_at_once(lab, spread, at_once):
    line = quote(lab, array="1-12", time_s=60, spread=spread)
    assert (line.cores, line.duration_s) == (at_once, 60 * 12 / at_once)
    assert len(lab.submit(array="1-12", time_s=60, spread=spread).attempts) == at_once or not spread


def test_host_without_the_label_is_not_quoted(lab):
    assert (quote(lab).host, quote(lab, spread="rack").host) == ("a", "b")


def test_gang_is_quoted_at_the_pace_of_the_host_that_its_spread_forces_on_it(lab):
    lab.submit("bob", cpus=4, bid=10**6, require="host=d")
    lab.run()
    assert quote(lab, nodes=2, cpus=4, require="rack").cores == 8
    assert quote(lab, nodes=2, cpus=4, spread="rack").cores < 1
    with pytest.raises(TycoonError, match="spread"):
        quote(lab, nodes=3, spread="rack")
