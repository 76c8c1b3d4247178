"""The parts of `tycoon top`'s screen, as lines. All text goes through `plain`, or through a table's cells."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from tycoon_cli import display, outcomes
from tycoon_cli.commands.hosts import state_words
from tycoon_cli.commands.views import job_cells
from tycoon_cli.team_views import amount_words
from tycoon_cli.top.board import Board, Detail, Host
from tycoon_core.messages.cards import CardInfo
from tycoon_core.messages.events import TeamStanding
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.money import format_credits
from tycoon_core.text import printable
from tycoon_core.units import format_cores, format_duration

_COLOURS = ("cyan", "magenta", "yellow", "green", "blue", "red")
_JOB_COLUMNS = (
    *("ID", "NAME", "OWNER", "CPUS", "BID cr/h", "PAID cores", "MEASURED", "GPUS"),
    *("PAYING cr/h", "SPENT cr", "TIME", "STATE"),
)
_LEAST_NEEDED_FIRST = ("CPUS", "TIME", "OWNER", "MEASURED", "SPENT cr", "PAYING cr/h", "GPUS", "PAID cores")
_STATE_CHARS = 16
_HOST_CHARS = 20
_HOLDERS_NAMED = 12
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")


class Look(NamedTuple):
    """`shades` tell neighbours in a bar apart where there is no colour; the last is for what nobody holds."""

    width: int
    shades: str


class Part(NamedTuple):
    job: int
    owner: str
    fraction: float


def plain(text: str, style: str = "") -> Text:
    line = Text()
    line.append(printable(text), style)
    return line


def _colour(job: int) -> str:
    return _COLOURS[job % len(_COLOURS)]


def account_line(board: Board) -> Text:
    line = plain(board.account, "bold")
    if not (money := board.overview):
        return line
    line.append(f"  {format_credits(money.balance)} cr")
    if money.lasts_s is not None:
        line.append(
            f", runs out in {format_duration(money.lasts_s // 60 * 60 or money.lasts_s)}", "bold yellow"
        )
    if money.arrears:
        line.append(f", owes {format_credits(money.arrears)}", "bold red")
    line.append(f"  paying {format_credits(money.paying)} cr/h, earning {format_credits(money.income)}")
    return line.append(", so it lasts" * (money.lasts_s is None))


def hosts_title(hosts: Sequence[Host]) -> Text:
    up = [host.info for host in hosts if host.info.state != "down"]
    paid, cores = sum(host.paid_cores for host in up), sum(host.cores for host in up)
    return plain(
        f"HOSTS  {len(up):,} of {len(hosts):,} up, {paid:,.1f} of {format_cores(cores)} paid for", "dim"
    )


def host_lines(hosts: Sequence[Host], look: Look) -> Iterator[Text]:
    """A line for each host's cores, and one for each of its cards."""
    label_chars = min(_HOST_CHARS, look.width // 4, max((len(host.info.name) for host in hosts), default=0))
    label_chars = max(label_chars, len("  gpu 00") * any(host.info.cards for host in hosts))

    def line(label: str, parts: list[Part], price: str, note: str) -> Text:
        text = plain(label)
        text.truncate(label_chars, overflow="ellipsis", pad=True)
        parts.sort(key=lambda part: -part.fraction)
        text.append(" ").append(stacked_bar(parts, max(4, min(40, look.width // 4)), look.shades))
        text.append(f" {price:>16} ")
        if note:
            text.append(plain(f" {note}", "bold red"))
        for part in parts[:_HOLDERS_NAMED]:
            text.append(plain(f" {part.job} {part.owner} {part.fraction:.0%} ", _colour(part.job)))
        return text.append(f" and {len(parts) - _HOLDERS_NAMED:,} more" * (len(parts) > _HOLDERS_NAMED))

    for info, holders in hosts:
        parts = [Part(each.job, each.owner, each.paid_cores / info.cores) for each in holders]
        price = f"{format_credits(info.price)} cr/core-h" if info.price else "free"
        yield line(info.name, parts, price * (info.state != "down"), state_words(info).removeprefix("up"))
        for card in info.cards:
            parts = [
                Part(each.job, each.owner, 1 if card.state == "held" else each.paid) for each in card.holders
            ]
            yield line(
                f"  gpu {card.index}",
                parts,
                _card_price(card),
                card.fault or "outside use" * bool(card.strangers),
            )


def _card_price(card: CardInfo) -> str:
    return (
        f"{format_credits(card.price)} cr/h"
        if card.price
        else card.state * (card.state in ("free", "shared", "held"))
    )


def stacked_bar(parts: Sequence[Part], width: int, shades: str) -> Text:
    """Ends are rounded rather than lengths, so that many small parts still add up."""
    bar, total, drawn = Text(), 0.0, 0
    for part in parts:
        total += part.fraction
        if (cells := round(min(total, 1) * width) - len(bar)) > 0:
            bar.append(shades[drawn % (len(shades) - 1)] * cells, _colour(part.job))
            drawn += 1
    return bar.append(shades[-1] * (width - len(bar)), "dim")


def job_lines(jobs: Sequence[JobInfo], selected: JobInfo | None, look: Look) -> list[Text]:
    """With their header. A narrow screen loses columns."""
    rows = [
        job_cells(job)
        | {
            "PAYING cr/h": format_credits(job.paying) if job.state == "running" else "-",
            "GPUS": f"{job.paid_gpus:.2f}" if job.gpus and job.state == "running" else "-",
        }
        for job in jobs
    ]
    headers = [name for name in _JOB_COLUMNS if name != "GPUS" or any(job.gpus for job in jobs)]
    for spare in ("", *_LEAST_NEEDED_FIRST):
        headers = [name for name in headers if name != spare]
        header, *lines = display.table_lines(headers, ([row[name] for name in headers] for row in rows))
        if header.index("STATE") + _STATE_CHARS <= look.width:
            break
    texts = [plain(f"  {header}", "dim")]
    for job, line in zip(jobs, lines, strict=True):
        text = plain(">" if job is selected else look.shades[0], _colour(job.id)).append(" ")
        texts.append(text.append(line, "reverse" if job is selected else "dim" if job.finished else ""))
    return texts


def team_lines(teams: Sequence[TeamStanding]) -> list[Text]:
    rows = [
        [
            each.team.name + " (stopped)" * each.team.stopped,
            str(each.use.running),
            str(each.use.waiting),
            amount_words(each.use.used),
            amount_words(each.use.min if each.team.min else None),
            amount_words(each.use.max if each.team.max else None, zeros=True),
        ]
        for each in teams
    ]
    header, *lines = display.table_lines(("TEAM", "RUNNING", "WAITING", "USED", "MIN", "MAX"), rows)
    return [
        plain(header, "dim"),
        *(plain(line, "bold" * each.is_mine) for each, line in zip(teams, lines, strict=True)),
    ]


def job_title(job: JobInfo) -> Text:
    where = f" on {outcomes.host_words(hosts)}" if (hosts := job.hosts or [job.host or ""]) != [""] else ""
    words = f"Job {job.id}{where}: {outcomes.size_words(job)}, bidding {outcomes.bid_words(job)}. {job.name}"
    return plain(words, "bold")


def preview_lines(detail: Detail, width: int) -> list[Text]:
    offers = [
        f"[{key}] {each.urgency} {each.cores if each.gpus is None else each.gpus:.2f} "
        f"for {format_credits(each.paying)}"
        for key, each in enumerate(detail.previews, 1)
        if each.urgency
    ]
    unit = "Cores" if all(each.gpus is None for each in detail.previews) else "GPUs"
    lines = [f"{unit} for cr/h:"] * bool(offers)
    for offer in offers:
        fits = len(lines[-1]) + len(offer) + 2 <= width
        lines.append(f"{lines.pop() if fits else ''}  {offer}")
    return list(map(plain, lines))


def log_lines(detail: Detail, count: int) -> list[Text]:
    """A progress bar shows as it was last drawn, and colours are dropped."""
    lines = detail.log.decode(errors="replace").removesuffix("\n").split("\n") if detail.log else []
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines[max(0, len(lines) - count) :])
    return [plain(_COLOUR_CODE.sub("", line).expandtabs()) for line in shown]
