"""A pytest plug-in. The contract skips a driver that cannot be opened, and here that must not pass."""

import os

import pytest

_FOR_ROOT_ONLY = ("may not deny devices", "only root")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not (os.geteuid() and any(why in str(report.longrepr) for why in _FOR_ROOT_ONLY)):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report
