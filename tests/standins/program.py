"""A program that uses every card that CUDA would show it, and next to no CPU.

Its duty is the part of the time that it has kernels to run; a file `duty-PID` in the folder changes it.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

_STEP_S = 0.01


def visible(uuids):
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return uuids if mask is None else [uuid for uuid in uuids if uuid in mask.split(",")]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for option in ("--duty", "--mem-mib", "--queue-s", "--seconds"):
        parser.add_argument(option, type=float, required=True)
    options, pid = parser.parse_args(), os.getpid()
    cards = json.loads((options.folder / "machine.json").read_text())["cards"]
    uuids = visible([card["uuid"] for card in cards])
    if not uuids:
        sys.exit("no CUDA-capable device is detected")
    journals = [os.open(options.folder / uuid, os.O_WRONLY | os.O_APPEND) for uuid in uuids]
    control, duty = options.folder / f"duty-{pid}", options.duty
    began = last = time.monotonic()
    while (now := time.monotonic()) < began + options.seconds and options.folder.exists():
        if control.exists():
            duty = float(control.read_text())
        work_s = options.queue_s if duty >= 1 else duty * min(now - last, options.queue_s)
        for journal in journals:
            os.write(journal, f"{now} {pid} {options.mem_mib * 2**20} {work_s} {options.queue_s}\n".encode())
        last = now
        time.sleep(_STEP_S)


if __name__ == "__main__":
    main()
