"""The commands that scripts call in loops load only what they use."""

import pytest

from harness import Cluster

SLOW = {"aiohttp", "asyncio", "inspect", "numpy", "rich", "shutil", "ssl", "typing_extensions"}


@pytest.mark.parametrize("line", ["submit -- true", "bid 1 high", "show 1"])
def test_command_leaves_slow_modules_out(line, tmp_path):
    done = Cluster(tmp_path).cli(*line.split(), check=False, env={"PYTHONVERBOSE": "1"})
    loaded = {each.split("'")[1] for each in done.stderr.decode().splitlines() if each.startswith("import '")}
    assert b"There is no cluster" in done.stderr
    assert "tycoon.client" in loaded
    assert not loaded & SLOW
