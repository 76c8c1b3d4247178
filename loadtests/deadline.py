"""What a deadline job pays beside one that bids `critical` throughout, against the same real competing load.

python loadtests/deadline.py [--work SECONDS]
"""

import argparse
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from harness import running_cluster, spinner

SLACKS = (1.5, 2, 4)


def work(seconds):
    return [sys.executable, "-c", f"import time\nwhile time.process_time() < {seconds}: sum(range(10**5))"]


def compare(cores, rival_urgency, work_s):
    with running_cluster("--cpus", str(cores)) as cluster:
        # A new account for each run, so that every one starts from the same pace.
        def run(**options):
            rival = cluster.user().submit(spinner(cores), cpus=cores, urgency=rival_urgency)
            rival.wait(until="started")
            info = cluster.user().submit(work(work_s), **options).wait()
            rival.cancel()
            assert info.state == "succeeded"
            return info

        critical = run(urgency="critical")
        for slack in SLACKS:
            deadline = time.time() + slack * work_s
            steered = run(time=work_s, deadline=deadline)
            print(
                f"{cores} cores, {rival_urgency} rival, deadline {slack}x the work: "
                f"{deadline - steered.ended_at:+.1f} s to spare; {steered.spent:.4f} credits, "
                f"{steered.spent / critical.spent:.1%} of critical's {critical.spent:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=float, default=10)
    work_s = parser.parse_args().work
    for cores, rival_urgency in [(1, "normal"), (1, "high"), (2, "normal")]:
        if cores <= len(os.sched_getaffinity(0)):
            compare(cores, rival_urgency, work_s)
