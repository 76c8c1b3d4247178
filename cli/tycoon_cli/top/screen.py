"""Fits `tycoon top`'s panels to a terminal of any size. Only what is in sight is formatted."""

import textwrap
from itertools import islice

from rich.text import Text

from tycoon_cli.top import panels
from tycoon_cli.top.board import Board, Host
from tycoon_cli.top.panels import Look, plain
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.text import printable

_KEYS = {
    "jobs": "q quit  + - bid  1-4 urgency  j k select  a {whose} jobs  Tab hosts",
    "hosts": "q quit  j k scroll  Tab teams",
    "teams": "q quit  j k scroll  Tab jobs",
}
_LEAST_FOR_HOSTS, _LEAST_FOR_DETAIL, _LEAST_FOR_TEAMS = 7, 11, 28


def frame(board: Board, look: Look, height: int) -> list[Text]:
    """Exactly `height` lines."""
    top = [panels.account_line(board)]
    if board.trouble:
        top.append(plain(f"Not live; trying again. {board.trouble}", "bold white on red"))
    keys = _KEYS[board.view].format(whose="my" if board.everyone else "all")
    bottom = [plain(board.note, "bold") if board.note else plain(keys, "dim")]
    room = max(0, height - len(top) - len(bottom))
    body = _jobs_view(board, look, room) if board.view == "jobs" else _scrolled_view(board, look, room)
    lines = [*top, *body[:room], *(Text() for _ in range(room - len(body))), *bottom][:height]
    for line in lines:
        line.truncate(look.width, overflow="crop")
    return lines


def snapshot(board: Board, look: Look) -> list[Text]:
    """Everything, for a file or a pipe."""
    hosts, teams = _hosts(board, None), board.overview.teams if board.overview else []
    lines = [panels.account_line(board), Text(), panels.hosts_title(hosts), *panels.host_lines(hosts, look)]
    if teams:
        lines += [Text(), *panels.team_lines(teams)]
    return [
        *lines,
        Text(),
        *(panels.job_lines(board.listed(), None, look) if board.jobs else [_no_jobs(board)]),
    ]


def _no_jobs(board: Board) -> Text:
    return plain("No job runs or waits." if board.everyone else "No job of yours runs or waits.")


def _hosts(board: Board, job: JobInfo | None) -> list[Host]:
    """By name; for a job, its own come first and then the dearest."""
    if job is None:
        return [board.hosts[name] for name in sorted(board.hosts)]
    own = {*job.hosts, job.host}
    return sorted(
        board.hosts.values(), key=lambda host: (host.info.name not in own, -host.info.price, host.info.name)
    )


def _scrolled_view(board: Board, look: Look, room: int) -> list[Text]:
    if board.view == "teams":
        if not (board.overview and board.overview.teams):
            return [plain("There are no teams.")]
        title, *lines = panels.team_lines(board.overview.teams)
        board.scrolled = max(0, min(board.scrolled, len(lines) - room + 1))
        return [title, *lines[board.scrolled :]]
    hosts = _hosts(board, None)
    skipped = board.scrolled = max(0, min(board.scrolled, _lines_of(hosts) - room + 1))
    first = 0
    while first < len(hosts) and skipped >= (size := _lines_of(hosts[first : first + 1])):
        first, skipped = first + 1, skipped - size
    shown = panels.host_lines(hosts[first : first + room], look)
    return [panels.hosts_title(hosts), *islice(shown, skipped, skipped + room)]


def _lines_of(hosts: list[Host]) -> int:
    return sum(1 + len(host.info.cards) for host in hosts)


def _jobs_view(board: Board, look: Look, room: int) -> list[Text]:
    job, listed, lines = board.selected(), board.listed(), []
    if room >= _LEAST_FOR_HOSTS:
        hosts, most = _hosts(board, job), room // 4 if job else room - 4
        lines += [panels.hosts_title(hosts), *islice(panels.host_lines(hosts[:most], look), most), Text()]
    if room >= _LEAST_FOR_TEAMS and board.overview and (teams := board.overview.teams):
        lines += [*panels.team_lines(sorted(teams, key=lambda each: not each.is_mine)[: room // 8]), Text()]
    if job is None:
        return [*lines, _no_jobs(board)]
    left = room - len(lines)
    rows = max(1, min(len(listed), (left // 2 if room >= _LEAST_FOR_DETAIL else left) - 1))
    first = max(0, min((place := board.place()) - rows // 2, len(listed) - rows))
    lines += panels.job_lines(listed[first : first + rows], job, look)[left == 1 :]
    lines.append(plain(f"  {place + 1:,} of {len(listed):,} jobs" * (rows < len(listed)), "dim"))
    return lines + _detail(board, job, look, room - len(lines))


def _detail(board: Board, job: JobInfo, look: Look, room: int) -> list[Text]:
    lines, detail = [panels.job_title(job)], board.detail
    if detail.job != job.id:
        return lines
    told = [job.detail or ""] if job.finished else detail.why
    why = [plain(part) for each in told for part in textwrap.wrap(printable(each), look.width)]
    lines += why[: max(1, (room - len(lines)) // 2) if detail.log else None]
    lines += panels.preview_lines(detail, look.width) * (not job.finished)
    if detail.log or detail.log_note:
        whose = "" if detail.task is None else f" of task {detail.task}"
        lines.append(plain(f"OUTPUT{whose}  {detail.log_note}", "dim"))
    return lines + panels.log_lines(detail, room - len(lines))
