"""`loadtests/width` must be given a row for each new command, route, method and view."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize("kind", ["commands", "rest", "library", "views"])
def test_everything_is_timed_or_left_out_with_a_reason(kind, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "loadtests")
    assert importlib.import_module(f"width.{kind}").missing() == []
