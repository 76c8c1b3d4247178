"""Enforcement: three ways to make the kernel give each job its share, behind one interface."""

from collections.abc import Callable, Sequence

from tycoon_hostagent.drivers.base import Driver, Unsupported
from tycoon_hostagent.drivers.cgroup_v1 import CgroupV1
from tycoon_hostagent.drivers.cgroup_v2 import CgroupV2
from tycoon_hostagent.drivers.duty import DutyCycle

DRIVERS: dict[str, Callable[[str, Sequence[str], int, bool], Driver]] = {
    kind.name: kind for kind in (CgroupV2, CgroupV1, DutyCycle)
}
"""Best first."""


def open_driver(
    choice: str, group: str, earlier_roots: Sequence[str], cores: int, *, cards: bool = False
) -> tuple[Driver, dict[str, str]]:
    """The named driver, or with `auto` the best that works here; and why better ones were passed over.

    Only a host with `cards` pays for the groups that pause jobs and deny them devices.
    """
    passed_over: dict[str, str] = {}
    for name in DRIVERS if choice == "auto" else [choice]:
        try:
            return DRIVERS[name](group, earlier_roots, cores, cards), passed_over
        except (Unsupported, OSError) as reason:
            passed_over[name] = str(reason)
    raise Unsupported(f"The {choice} driver cannot work here: {passed_over[choice]}.")
