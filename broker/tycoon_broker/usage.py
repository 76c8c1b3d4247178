"""Daily totals of what each user has used and paid in each team.

An attempt remembers how much of it has been counted, and that is stored in the same batch as the totals, so a
restart neither loses nor repeats any. Days are in UTC.
"""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta

from tycoon_broker.jobs import Attempt, LiveJob
from tycoon_broker.leaps import Leaps
from tycoon_core.errors import InvalidInput
from tycoon_core.messages.usage import MAX_DAYS, Period, UsageLine, UsageQuery
from tycoon_core.money import HOUR_S, to_credits
from tycoon_core.service.store import Store

_COLUMNS = ("jobs", "core_s", "gpu_s", "gib_s", "micros")
_DEFAULT_DAYS = 30
_DAYS_A_READ = 16
_READ = "local days = {} for at, key in ipairs(KEYS) do days[at] = redis.call('HGETALL', key) end return days"


def _day(now: float) -> date:
    return datetime.fromtimestamp(now, UTC).date()


def key_of(now: float) -> str:
    return f"usage:{_day(now)}"


def count(store: Store, job: LiveJob, attempt: Attempt, gpus: float, now: float, leaps: Leaps) -> None:
    """Add what is new of an attempt. The caller then stores or closes the attempt."""
    terms, status, (cpu_s, spent_micros, until) = job.record.terms, attempt.status, attempt.counted
    if status.started_at is None:
        return
    end = status.ended_at or now
    held_s = leaps.passed_s(until or status.started_at, end)
    attempt.counted = max(cpu_s, status.cpu_s), max(spent_micros, status.spent_micros), end
    gib_s = (terms.mem_bytes or 0) / (1 << 30) * held_s
    new = (
        int(status.finished),
        status.cpu_s - cpu_s,
        gpus * held_s,
        gib_s,
        status.spent_micros - spent_micros,
    )
    for column, amount in zip(_COLUMNS, new, strict=True):
        if amount > 0:
            _add(store, job, column, amount, now)


def count_tasks(store: Store, job: LiveJob, tasks: int, now: float) -> None:
    """Those of a batch, whose use is counted with their attempt's."""
    _add(store, job, "jobs", tasks, now)


def _add(store: Store, job: LiveJob, column: str, amount: float, now: float) -> None:
    terms = job.record.terms
    store.write("HINCRBYFLOAT", key_of(now), f"{terms.owner} {terms.team or ''} {column}", amount)


async def report(
    store: Store, query: UsageQuery, is_shown: Callable[[str, str | None], bool], now: float
) -> list[UsageLine]:
    until = query.until or max(_day(now), query.since or date.min)
    since = query.since or until - timedelta(min(_DEFAULT_DAYS, until.toordinal()) - 1)
    if (length := (until - since).days + 1) > MAX_DAYS:
        raise InvalidInput(f"A report covers at most {MAX_DAYS:,} days, not {length:,}.")
    totals = defaultdict[tuple[date, str, str], dict[str, float]](lambda: dict.fromkeys(_COLUMNS, 0.0))
    for first in range(0, length, _DAYS_A_READ):
        days = [since + timedelta(offset) for offset in range(first, min(first + _DAYS_A_READ, length))]
        for day, flat in zip(days, await store.read_script(_READ, [f"usage:{d}" for d in days]), strict=True):
            period = max(since, _start_of(query.period, day))
            for field, amount in zip(flat[::2], flat[1::2], strict=True):
                user, team, column = field.decode().split(" ")
                if is_shown(user, team or None):
                    line = period, user * (query.by != "team"), team * (query.by != "user")
                    totals[line][column] += float(amount)
    return [
        UsageLine(
            period,
            user or None,
            team or None,
            round(sums["jobs"]),
            core_hours=round(sums["core_s"] / HOUR_S, 6),
            gpu_hours=round(sums["gpu_s"] / HOUR_S, 6),
            gib_hours=round(sums["gib_s"] / HOUR_S, 6),
            spent=to_credits(round(sums["micros"])),
        )
        for (period, user, team), sums in sorted(totals.items())
    ]


def _start_of(period: Period, day: date) -> date:
    match period:
        case "all":
            return date.min
        case "day":
            return day
        case "week":
            return day - timedelta(day.weekday())
        case "month":
            return day.replace(day=1)
        case "year":
            return day.replace(month=1, day=1)
