"""The documented torch.distributed example, across two agents in network namespaces. It needs PyTorch."""

import shutil
from pathlib import Path

import pytest

from harness import running_cluster
from network import machines


@pytest.mark.skipif(not shutil.which("torchrun"), reason="torchrun is not on the PATH")
def test_bare_torchrun_trains_across_two_hosts():
    with (
        machines(2) as (first, second),
        running_cluster("--listen", first.address, prefix=first.prefix) as head,
    ):
        head.join("node", prefix=second.prefix)
        done = head.cli(
            "run", "--nodes", "2", "--", "torchrun", "examples/allreduce.py", cwd=Path(__file__).parents[1]
        )
    assert done.stdout.decode().splitlines() == ["rank 0 of 2: slope 1.500", "rank 1 of 2: slope 1.500"]
