"""Teams: nested queues with a part of the income, a guarantee and limits. The bank keeps them."""

from typing import Literal

import msgspec

Order = Literal["bid", "fifo", "fair"]


class Setting(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A request that is kept as it came."""


class Amount(Setting, frozen=True):
    """Some of each resource. One that is left out counts as `percent` of the whole, if that is given."""

    cpus: float | None = None
    mem_bytes: int | None = None
    gpus: float | None = None
    percent: float | None = None


class Team(Setting, frozen=True, kw_only=True):
    """`name` is a path such as `research.vision`. A team's limits also bind all the teams beneath it.

    `min` is guaranteed, and `max` caps what running jobs have asked for; a percentage is of the cluster.
    `user_max` caps each user; there a percentage is of the nearest maximum, or else of the cluster.
    A job that states no memory gets `default_mem_bytes`. A stopped team takes no new jobs.

    `members` share the team's income by their weights. They, `submitters` and `admins` may submit, here and
    beneath. Jobs of those in `default_for` come here unless they name a team. Each entry of the four is an
    account, `@group` for a Unix group, or `*`.
    """

    name: str
    weight: float = 1
    members: dict[str, float] = msgspec.field(default_factory=dict)
    submitters: list[str] = msgspec.field(default_factory=list)
    admins: list[str] = msgspec.field(default_factory=list)
    default_for: list[str] = msgspec.field(default_factory=list)
    order: Order = "bid"
    stopped: bool = False
    min: Amount | None = None
    max: Amount | None = None
    user_max: Amount | None = None
    max_running: int | None = None
    max_waiting: int | None = None
    user_max_running: int | None = None
    user_max_waiting: int | None = None
    job_mem_bytes: int | None = None
    default_mem_bytes: int | None = None
    job_time_s: float | None = None


class Rights(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one account may do, with groups resolved. Each list names every team, nested ones included."""

    default: str | None = None
    submits: list[str] = []
    administers: list[str] = []


class TeamUse(msgspec.Struct):
    """What the unfinished jobs in a team and beneath it have asked for, beside its limits as amounts."""

    name: str
    running: int
    waiting: int
    used: Amount
    min: Amount
    max: Amount


def lineage(name: str) -> list[str]:
    """A team's name, and then those of the teams above it."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)]
