"""The blocks of docs/walkthroughs.md, run as they are written on five machines in network namespaces."""

import getpass
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from harness import TYCOON, running_cluster
from network import machines

PAGE = Path(__file__).parent.parent / "docs" / "walkthroughs.md"
FEW_FILES = ["prlimit", "--nofile=512:512"]


class Lab:
    def __init__(self, homes, folder):
        self.homes, self.folder = homes, folder

    def follow(self, heading):
        """All that the section's commands print."""
        section, printed = PAGE.read_text().partition(f"## {heading}")[2].partition("\n## ")[0], ""
        for machine, block in re.findall(r"```sh\n# on (.+?)\n(.*?)```", section, re.DOTALL):
            home = self.homes[machine]
            env = home.env | {
                "PATH": f"{Path(TYCOON).parent}:{os.environ['PATH']}",
                "USER": getpass.getuser(),
            }
            done = subprocess.run(
                [*home.prefix, "bash", "-euo", "pipefail", "-c", block],
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
            assert done.returncode == 0, done.stdout
            printed += done.stdout
        return printed


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with (
        machines(5) as (first, *others),
        running_cluster(prefix=[*first.prefix, *FEW_FILES], is_started=False) as head,
    ):
        guests = [head.guest([*machine.prefix, *FEW_FILES]) for machine in others]
        names = "node1", "node2", "node3", "ada's laptop", "alan's laptop"
        lab = Lab(dict(zip(names, [head, *guests], strict=True)), tmp_path_factory.mktemp("shared"))
        lab.follow("An administrator")
        yield lab


def test_administrator_has_three_hosts_over_tls_and_two_teams(lab):
    laptop = lab.homes["alan's laptop"]
    assert [(host["state"], host["url"][:8]) for host in laptop.json("hosts")] == [("up", "https://")] * 3
    ada, alan = lab.homes["ada's laptop"].json("balance"), laptop.json("balance")
    assert (ada["team"], alan["team"]) == ("vision", "speech")
    assert ada["income"] == pytest.approx(2 * alan["income"])


def test_researcher_meets_her_deadline(lab):
    assert "epoch 1\nepoch 2\nepoch 3\nepoch 4\n" in lab.follow("A researcher")
    [job] = lab.homes["ada's laptop"].json("jobs")
    assert (job["state"], job["team"]) == ("succeeded", "vision")
    assert job["ended_at"] < job["goal"]["deadline"]


@pytest.mark.timeout(300)
def test_three_agents_run_each_of_a_sweeps_5000_tasks_exactly_once(lab):
    printed, laptop = lab.follow("A sweep"), lab.homes["alan's laptop"]
    assert "cannot read input 1234" in printed
    assert printed.endswith("3000 9000000\n")
    expected = [str(task) for task in range(1, 5001)]
    assert Counter((lab.folder / "tried.txt").read_text().split()) == Counter(expected)
    assert (lab.folder / "scores.txt").read_text().split()[::2] == expected
    [job] = laptop.json("jobs")
    tasks = laptop.json("tasks", str(job["id"]))
    assert len({task["host"] for task in tasks}) == 3
    assert {task["task"]: task["attempt"] for task in tasks if task["attempt"] != 1} == {1234: 2}
    assert laptop.json("audit")["ok"]
