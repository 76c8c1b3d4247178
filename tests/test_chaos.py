"""A short chaos run. `make chaos` is the long one."""

import subprocess
import sys
from pathlib import Path

import pytest

from network import machines
from sentinel import check_version


@pytest.mark.timeout(400)
def test_short_chaos_run_ends_with_a_clean_audit():
    check_version()
    with machines(0):  # Skips the test where there can be no namespaces.
        script = Path(__file__).parent.parent / "loadtests" / "chaos.py"
        argv = [sys.executable, script, "--faults", "8", "--longest", "1", "--users", "4", "--seed", "1"]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "8 faults" in done.stdout
    assert "Jobs: {'acknowledged'" in done.stdout
