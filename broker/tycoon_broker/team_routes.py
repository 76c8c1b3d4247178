"""The broker's routes for what teams use now, and what they and their users have used."""

from tycoon_broker import usage
from tycoon_broker.directory import DirectoryCopy
from tycoon_broker.lifecycle import Lifecycle
from tycoon_broker.slices import in_slices
from tycoon_broker.upkeep import count_usage
from tycoon_core import routes
from tycoon_core.errors import Forbidden, NotFound
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.messages.teams import Team, TeamUse, lineage
from tycoon_core.messages.usage import UsageLine, UsageQuery
from tycoon_core.service.web import Api, Call


def team_use(life: Lifecycle, team: Team) -> TeamUse:
    teams, tally = life.quotas.teams, life.quotas.tallies.of(team.name)
    amounts = tally.used, teams.minimum(team), teams.maximum(team)
    return TeamUse(team.name, tally.running, tally.waiting, *(each.shown() for each in amounts))


class TeamRoutes:
    def __init__(self, life: Lifecycle, directory: DirectoryCopy) -> None:
        self._life, self._teams, self._directory = life, life.quotas.teams, directory

    def add_to(self, api: Api) -> None:
        api.add(routes.TEAM_USE, self._use, PEOPLE)
        api.add(routes.USAGE, self._usage, PEOPLE)

    async def _use(self, call: Call, _: None) -> list[TeamUse]:
        return [team_use(self._life, team) for team in self._teams.by_name.values()]

    async def _usage(self, call: Call, query: UsageQuery) -> list[UsageLine]:
        life, caller = self._life, call.caller
        administered, sees_all = set(self._teams.administered_by(caller.name)), caller.role == "admin"
        if query.user not in (None, caller.name) and not (sees_all or administered):
            raise Forbidden("Only administrators, of the cluster or of a team, may see another's usage.")
        if query.user and query.user not in self._directory.standings:
            raise NotFound(f"There is no account {query.user[:80]!r}.", code="unknown_account")
        named = query.team and self._teams.find(query.team, caller.name, may_be_gone=True)

        def is_shown(user: str, team: str | None) -> bool:
            path = lineage(team) if team else []
            asked = query.user in (None, user) and named in (None, *path)
            return asked and (sees_all or user == caller.name or not administered.isdisjoint(path))

        life.records.store.check_writable()
        await in_slices(count_usage(life, lambda terms: is_shown(terms.owner, terms.team)))
        await life.records.store.commit()
        lines = await usage.report(life.records.store, query, is_shown, life.clock())
        if query.team and not lines:  # A removed team has a history, but a mistyped one has none.
            self._teams.find(query.team, caller.name)
        return lines
