"""How long a lab is without service when the bank or the broker that leads is lost. It takes root.

python loadtests/failover.py [--rounds N]

The clock runs from just before the fault until a call of the library, made at once from another machine, has
succeeded: a transfer for the bank, and for the broker a job that is submitted and has run to its end.
"""

import argparse
import statistics
import time

from site_of_eight import eventually, site


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with site() as lab:
        market = lab.desk.client()
        uses = {
            "bank": lambda: market.transfer("root", 0.01),
            "broker": lambda: market.submit(["true"], cwd="/", require="host=one").wait(),
        }
        faults = {
            "killed": lab.killed,
            "frozen": lab.frozen,
            "cut off": lambda head, _: lab.cut_off(head),
        }
        for name, fault in faults.items():
            for service, use in uses.items():
                seconds = []
                for _ in range(rounds):
                    for head in (lab.head, lab.standby):
                        head.cli("up")
                    eventually(lambda: [host.state for host in market.hosts()] == ["up"] * 3, 60)
                    use()
                    leader, began = lab.leader(service), time.monotonic()
                    with fault(leader, service):
                        use()
                        seconds.append(time.monotonic() - began)
                print(
                    f"{service:6} {name:8} {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f} s"
                )
        assert market.audit().problems == []


if __name__ == "__main__":
    main()
