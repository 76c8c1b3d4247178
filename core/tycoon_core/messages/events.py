"""What the broker tells those who watch it: changes as they come, and what a dashboard shows beside them."""

from typing import Annotated, Literal

import msgspec

from tycoon_core.market import Urgency
from tycoon_core.messages.accounts import Request, Role
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.messages.jobs import JobInfo, WaitSeconds
from tycoon_core.messages.teams import Team, TeamUse
from tycoon_core.money import to_micros

Cursor = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{16}\.[0-9]{1,18}\.[0-9]{1,18})?$")]


class Holder(msgspec.Struct):
    """What one job has at one host, over its `tasks` there. `paying` is in credits per hour."""

    job: int
    name: str
    owner: str
    tasks: int = 0
    paid_cores: float = 0.0
    measured_cores: float = 0.0
    paying: float = 0.0


class Event(msgspec.Struct, omit_defaults=True):
    """A `job`, or a `host` with its `holders`, as it now stands; or the `name` of a host that is gone.

    A `reset` says that changes may have been missed. All that there is follows it, so forget the rest.
    """

    kind: Literal["job", "host", "host_gone", "reset"]
    job: JobInfo | None = None
    host: HostInfo | None = None
    holders: list[Holder] = []
    name: str | None = None


class Watch(Request, kw_only=True):
    everyone: bool = False
    hosts: bool = True
    present: bool = True
    cursor: Cursor = ""


class EventsQuery(Watch, kw_only=True):
    """Your jobs or `everyone`'s, and the `hosts`: as they are at `present`, and with `follow` as they change.

    The last `id` of an earlier stream resumes it, as `cursor` or in the header Last-Event-ID.
    """

    follow: bool = False


class ChangesQuery(Watch, kw_only=True):
    """As for the event stream. Pass the last page's `cursor`. With `wait_s`, reply once there is news."""

    wait_s: WaitSeconds = 0


class EventPage(msgspec.Struct):
    """`more`: call again at once."""

    events: list[Event]
    cursor: str
    more: bool


class TeamStanding(msgspec.Struct):
    """`is_mine`: the caller may submit to it."""

    team: Team
    use: TeamUse
    is_mine: bool


class Overview(msgspec.Struct, kw_only=True):
    """The caller's credits, as the bank told them `age_s` ago, and the teams. Rates are per hour.

    At the present `income` and `paying`, the balance less the `arrears` is gone in `lasts_s`, or never.
    """

    account: str
    role: Role
    balance: float
    arrears: float
    income: float
    paying: float
    lasts_s: float | None
    age_s: float
    teams: list[TeamStanding]


class PreviewQuery(Request):
    """A `bid` in credits per hour, to be answered after the four urgencies."""

    bid: float | None = None

    def __post_init__(self) -> None:
        to_micros(self.bid or 0, "bid")


class Preview(msgspec.Struct):
    """What a bid would buy a job that kept busy, if no other bid changed. `gpus` is time on a shared card."""

    urgency: Urgency | None
    bid: float
    cores: float
    gpus: float | None
    paying: float
