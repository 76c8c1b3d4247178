"""`tycoon top` fits any terminal, keeps its selection, and takes only whole keys."""

import pytest

from tycoon_cli.top import screen
from tycoon_cli.top.board import VIEWS, Board, Detail
from tycoon_cli.top.panels import Look, Part, stacked_bar
from tycoon_cli.top.terminal import Keys
from tycoon_core.messages.cards import CardHolder, CardInfo
from tycoon_core.messages.events import Event, Holder, Overview, TeamStanding
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.messages.jobs import JobInfo
from tycoon_core.messages.teams import Amount, Team, TeamUse

NAME = "漢字[bold]\x1b[2J\n"


def job(number, state="running"):
    info = JobInfo(id=number, name=NAME, owner="alice", state=state, cpus=1, bid=5, submitted_at=0, host="h7")
    return Event("job", job=info)


def host(number):
    sharer = CardHolder(1, None, NAME, "alice", 1 << 30, 0.5, 0.5, 0, 1)
    card = CardInfo("GPU-1", 0, NAME, 1 << 34, "shared", 1, 0, 2, [sharer], [], NAME)
    info = HostInfo(f"h{number}", "", "up", "", 8, 0, {}, 1.5, 2, 8, 8, cards=[card], trouble=NAME)
    holders = [Holder(1, NAME, "alice", paid_cores=6), Holder(2, NAME, "bob", paid_cores=2)]
    return Event("host", host=info, holders=holders)


def board_of(hosts, jobs):
    board = Board("alice", everyone=True)
    board.apply([*map(host, range(hosts)), *map(job, range(1, jobs + 1))])
    team = TeamStanding(
        Team(name="vision"), TeamUse("vision", 1, 0, Amount(cpus=6), Amount(), Amount()), True
    )
    board.overview = Overview(
        account="alice",
        role="user",
        balance=90,
        arrears=0,
        income=10,
        paying=70,
        lasts_s=5400,
        age_s=0,
        teams=[team],
    )
    board.detail = Detail(1, why=[NAME], log=NAME.encode() + b"\xff\n" * 99, log_note=NAME)
    return board


def drawn(board, width=120, height=40):
    return [line.plain for line in screen.frame(board, Look(width, "#=+."), height)]


@pytest.mark.parametrize("size", [(0, 0), (1, 1), (3, 30), (1000, 10_000)])
def test_every_view_fits_every_terminal_as_plain_text(size):
    board = board_of(*size)
    for board.view in VIEWS:
        for width, height in ((1, 1), (5, 3), (20, 9), (40, 14), (80, 24), (200, 50)):
            lines = screen.frame(board, Look(width, "#=+."), height)
            assert len(lines) == height
            assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)


def test_the_screen_tells_who_holds_what_and_when_the_credits_run_out():
    text = "\n".join(drawn(board_of(10, 3)))
    assert "runs out in 1h30m" in text
    assert text.split("\n")[2].startswith(f"h7       {'#' * 22}{'=' * 8}   1.50 cr/core-h")
    assert "1 alice 75%  2 bob 25%" in text
    assert f"gpu 0  {'#' * 15}{'.' * 15}" in text
    assert "vision" in text


def test_the_last_of_many_jobs_and_hosts_can_be_reached():
    board = board_of(1000, 10_000)
    board.move(1 << 30)
    assert any(line.startswith("> 10000") for line in drawn(board))
    board.turn(1)
    board.move(1 << 30)
    assert [line.split()[0] for line in drawn(board)[-3:-1]] == ["h999", "gpu"]


def test_the_selection_stays_with_its_job_as_others_come_and_end():
    board = board_of(0, 50)
    board.move(1)
    board.apply(job(number, "succeeded") for number in range(1, 51))
    assert (board.selected().id, len(board.jobs)) == (2, 20)
    board.apply([Event("reset"), job(1), job(2, "pending")])
    assert board.selected().id == 2


def test_many_small_holders_still_fill_their_part_of_a_bar():
    assert stacked_bar([Part(number, "alice", 0.005) for number in range(100)], 6, "#=+.").plain == "#=+..."


def test_keys_are_the_same_however_the_input_is_cut():
    typed = b"j\x1b[A\x1b[14~\x1b[1;2B\x1b\x1b[1~\x1b[200~+4\x1b[B\x1b[201~\x1b+-"
    keys, whole = Keys(), Keys().feed(typed)
    assert whole == ["j", "up", "\x1b[14~", "\x1b[1;2B", "\x1b", "home", "\x1b+", "-"]
    assert [key for byte in typed for key in keys.feed(bytes([byte]))] == whole
