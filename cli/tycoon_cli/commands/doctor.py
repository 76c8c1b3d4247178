"""doctor: what would stop Tycoon from working here, and what to do about it."""

import argparse

from tycoon.home import Home
from tycoon_cli import checks, display, exits
from tycoon_core.text import printable


def doctor_options(parser: argparse.ArgumentParser) -> None:
    display.add_json(parser)


def doctor(args: argparse.Namespace) -> int:
    findings = checks.examine(Home())
    faults = sum(finding.status == "fail" for finding in findings)
    if args.json:
        display.print_json({"ok": not faults, "checks": findings})
    else:
        width = max(len(finding.name) for finding in findings)
        for finding in findings:
            lines = [finding.detail, *finding.notes, *([f"Next: {finding.hint}"] if finding.hint else [])]
            label = f"{finding.status:<4}  {finding.name:<{width}}  "
            print(label + f"\n{' ' * len(label)}".join(map(printable, lines)))
        print(f"\n{faults or 'No'} fault{'s' * (faults != 1)} found.")
    return exits.FAILED if faults else 0
