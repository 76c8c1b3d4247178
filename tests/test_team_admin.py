"""Teams and the currency at the real bank, through the command, the library and plain HTTP."""

import asyncio
import getpass
import grp
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

import tycoon
from harness import eventually, running_cluster
from test_bank import Books, Settlement
from test_rest import Rest
from tycoon.home import Home
from tycoon_cli.cluster import settings
from tycoon_cli.commands.usage import print_csv
from tycoon_core import routes
from tycoon_core.messages.policy import Policy
from tycoon_core.messages.settlement import DirectoryQuery, Receipt
from tycoon_core.messages.usage import UsageLine
from tycoon_core.money import MICROS
from tycoon_core.signing import peek


@pytest.fixture(scope="module")
def running():
    with running_cluster("--cpus", "1") as cluster:
        yield cluster


@pytest.fixture
def bank(running):
    yield running
    running.client().apply_teams(Policy(), force=True)
    assert running.client().audit().problems == []


@pytest.fixture
def admin(bank):
    return bank.client()


@pytest.fixture
def local(bank):
    return settings.load(Home(bank.home))


def said(done):
    return (done.stdout + done.stderr).decode()


def test_file_is_shown_first_then_applied_and_its_export_changes_nothing(bank, admin, tmp_path):
    ada, bob = bank.user().account, bank.user().account
    file = tmp_path / "teams.toml"
    file.write_text(f'[team.lab.x]\nmembers = {{ {ada} = 3, {bob} = 1, later = 1 }}\nmax = "50%"\n')
    shown = said(bank.cli("team", "apply", str(file), "--dry-run"))
    for words in ("+ team lab.x", '+ max = "50%"', "150.00", "dry run", "no account yet for later"):
        assert words in shown
    assert admin.teams() == []
    assert bank.json("team", "apply", str(file))["added"] == ["lab", "lab.x"]
    assert bank.json("team")[1]["incomes"] == {ada: 150, bob: 50}
    assert "lab.x" in said(bank.cli("balance", ada))
    exported = bank.cli("team", "export").stdout
    assert "No change." in said(bank.cli("team", "apply", "-", input=exported))
    assert "remove them all" in said(bank.cli("team", "apply", "-", input=b"", check=False))
    change = ["--add-members", f"{bob}=3", "--remove-members", "later", "--unset", "max", "--job-time", "2d"]
    assert f"members: -later, {bob} 1 -> 3" in said(bank.cli("team", "set", "lab.x", *change))
    shown = bank.json("team", "show", "lab.x")
    assert (shown["max"], shown["job_time_s"], shown["incomes"]) == (None, 172800, {ada: 100, bob: 100})


def test_concurrent_edits_are_all_kept_and_an_old_export_undoes_none(admin, tmp_path):
    admin.add_team("lab")
    file = tmp_path / "teams.toml"
    file.write_text(admin.export_teams())
    for weight in (2, 3):
        file.write_text(file.read_text() + f"[team.w{weight}]\n")
        assert admin.apply_teams(file).added == [f"w{weight}"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: admin.change_team("lab", add={"submitters": [f"s{n}", f"@g{n}"]}), range(16)))
    assert len(admin.team("lab").submitters) == 32
    with pytest.raises(tycoon.Conflict) as refused:
        admin.apply_teams(file)
    assert refused.value.code == "stale_policy"
    assert admin.apply_teams(file, force=True).applied


def test_broker_is_told_of_teams_rights_and_lent_income(bank, admin, local):
    ada, stranger = bank.user(), bank.user(unix_user="no-such-user")
    admin.add_team("lab", members=[ada.account, stranger.account])
    deal = Settlement(local, ada.account)

    def directory():
        return deal.call("broker", routes.DIRECTORY, DirectoryQuery())

    eventually(lambda: directory().standings[ada.account].extra_micros == 100 * MICROS)
    before = directory().version
    admin.add_team("unix", default_for=f"@{grp.getgrgid(os.getgid()).gr_name}")
    told = directory()
    assert (told.version > before, [team.name for team in told.teams]) == (True, ["lab", "unix"])
    assert [told.rights[each.account].default for each in (ada, stranger)] == ["unix", "lab"]
    assert admin.add_account("newcomer", unix_user=getpass.getuser()).team == "unix"
    assert admin.change_account("newcomer", unix_user="no-such-user").team is None
    deal.settle(0, final=True)
    eventually(lambda: stranger.balance().lent_income == 0)


def test_team_administrator_manages_only_its_team(bank, admin):
    lead, other = bank.user(), bank.user()
    admin.add_team("lab", admins=[lead.account], members=[lead.account])

    async def manage():
        async with tycoon.AsyncClient(home=bank.home, account=lead.account) as client:
            await client.stop_team("lab")
            await client.add_team("lab.x", members=[lead.account], max_running=2)
            return await client.teams()

    assert [(team.name, team.stopped) for team in asyncio.run(manage())] == [("lab", True), ("lab.x", False)]
    for refused in (
        lambda: lead.change_team("lab", weight=2),
        lambda: lead.change_team("lab", add={"members": other.account}),
        lambda: lead.apply_teams(Policy(), force=True),
        lambda: other.start_team("lab"),
        lambda: lead.close_account(other.account),
        lambda: lead.set_owner(admin.hosts()[0].name, lead.account),
    ):
        with pytest.raises(tycoon.Forbidden):
            refused()
    with pytest.raises(tycoon.Conflict, match="beneath"):
        admin.remove_team("lab")
    assert lead.remove_team("lab.x").removed == ["lab.x"]


def test_teams_over_plain_http_apply_once_and_refuse_bad_values(bank, admin):
    rest, key = Rest(bank), {"Idempotency-Key": "k"}
    first = rest(admin, "bank", "POST /v1/teams", {"name": "a.b"}, headers=key).json
    assert rest(admin, "bank", "POST /v1/teams", {"name": "a.b"}, headers=key).json == first
    assert rest(admin, "bank", "POST /v1/teams", {"name": "a.b"}).refusal == (409, "team_exists")
    assert rest(admin, "bank", "DELETE /v1/teams/a.b", headers=key).refusal == (409, "key_reused")
    assert rest(admin, "bank", "GET /v1/teams/a.c").refusal == (404, "unknown_team")
    for number in (-1, float("nan"), float("inf"), 2**64 - 1, True, "1", [1], b"1"):
        for line, body in [
            ("PATCH /v1/teams/a", {"settings": {"weight": number}}),
            ("PATCH /v1/teams/a", {"settings": {"min": {"cpus": number}}}),
            ("PATCH /v1/teams/a", {"settings": {"name": number}}),
            ("PATCH /v1/teams/a", {"weights": {"ada": number}}),
            ("POST /v1/teams", {"name": "c", "job_time_s": number}),
            ("PUT /v1/policy", {"policy": {"currency": {"savings_hours": number}}, "force": True}),
        ]:
            assert rest(admin, "bank", line, body, routes.MSGPACK).refusal[0] == 400, body
    assert rest(admin, "bank", "GET /v1/policy").json["revision"] == first["revision"]


def test_owner_earns_and_a_closed_account_leaves_everything_to_its_heir(bank, admin, local):
    owner, heir, leaver = (bank.user(income=0, balance=balance) for balance in (0, 0, 100))
    host = admin.hosts()[0].name
    assert bank.json("host", host, "--owner", owner.account)["owner"] == owner.account
    deal = Settlement(local, leaver.account)
    closure = bank.json("account", "close", leaver.account, "--to", heir.account)
    assert (closure["moved"], closure["held"]) == (90, 10)
    assert peek(deal.settle(4, final=True), Receipt).kind == "claim"
    assert [(line.kind, line.credits) for line in owner.statement().lines] == [("earnings", 4)]
    assert f"earned at {host}" in said(bank.cli("statement", owner.account))
    assert [line.credits for line in heir.statement().lines] == [90, 6]
    history = admin.statement(leaver.account)
    assert (history.account.closed, history.account.balance, history.earlier) == (True, 0, 0)
    with pytest.raises(tycoon.Unauthenticated):
        leaver.balance()
    with pytest.raises(tycoon.Conflict):
        admin.close_account(admin.account)
    assert admin.close_account(owner.account).hosts == [host]
    assert bank.json("currency")["owners"] == {}


def test_teams_outlast_a_crash_and_redis_alone_cannot_change_them(bank, admin, local):
    ada = bank.user()
    books, key = Books(bank, local), f"tycoon:{local.cluster}:bank:charter"
    books.keys = [key]
    admin.add_team("lab", members=[ada.account], max_running=1)
    older = books.redis.get(key)
    admin.add_team("rival", members=[bank.user().account], weight=3)
    for tamper in (
        lambda: books.redis.set(key, books.redis.get(key).replace(b"rival", b"allys")),
        lambda: books.redis.set(key, older),
        lambda: books.redis.delete(key),
    ):
        with books.restored():
            tamper()
            assert "teams and currency" in " ".join(ada.audit().problems)
    bank.kill("broker")
    listed = bank.cli("team")
    assert (b"rival" in listed.stdout, b"does not answer" in listed.stderr) == (True, True)
    before = ada.balance()
    bank.kill("bank")
    bank.cli("up")
    after = ada.balance()
    assert (after.income, after.savings_cap, after.team) == (50, 3600, "lab")
    assert before.balance <= after.balance < before.balance + 2


def test_usage_refuses_what_is_no_day(admin):
    for days in ({"since": "03/01/2027"}, {"until": "9999w"}, {"since": "today", "until": "7d"}):
        with pytest.raises(tycoon.InvalidInput):
            admin.usage(**days)


def test_csv_keeps_names_from_being_formulas(capsys):
    print_csv([UsageLine(date(2027, 3, 1), "=a,b", None, 2, 0.00001, 0.0, 100.0, 12.5)])
    assert capsys.readouterr().out.splitlines() == [
        "period,user,team,jobs,core_hours,gpu_hours,gib_hours,spent",
        '2027-03-01,"\'=a,b",,2,0.00001,0,100,12.5',
    ]
