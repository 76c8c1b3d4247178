"""The routes for teams and the currency. Every change is checked, stored and published in one place."""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from tycoon_bank import authority, team_edits
from tycoon_bank.economy import Economy, Plan
from tycoon_bank.journal import Charter, Journal
from tycoon_bank.rights import Groups, named, named_groups
from tycoon_bank.unix_groups import Found, UnixGroups
from tycoon_core import routes
from tycoon_core.errors import Conflict, Forbidden, TycoonError, Unavailable
from tycoon_core.messages.accounts import PEOPLE
from tycoon_core.messages.policy import (
    Difference,
    IncomeChange,
    Policy,
    PolicyInfo,
    PolicyRequest,
    TeamChange,
    TeamInfo,
)
from tycoon_core.messages.teams import Rights, Team
from tycoon_core.money import to_credits
from tycoon_core.service.store import Store
from tycoon_core.service.tasks import Changes
from tycoon_core.service.web import Api, Call, digest
from tycoon_core.team_rules import checked_policy

log = logging.getLogger(__name__)
_GROUPS_REFRESH_S = 60
_LEND_S = 1
_NEWCOMER_WAIT_S = 2
_NAMES_IN_NOTE = 20


class Teams:
    """`publish` queues the ledger's new entries and tells the broker."""

    def __init__(self, store: Store, journal: Journal, publish: Callable[[], None]) -> None:
        self._store = store
        self._journal = journal
        self._ledger = journal.ledger
        self._publish = publish
        self._unix = UnixGroups()
        self._changes = Changes()
        self.economy = Economy(self._ledger, journal.charter.policy, journal.charter.groups)

    def add_to(self, api: Api) -> None:
        api.add(routes.POLICY, self._policy, PEOPLE)
        api.add(routes.APPLY_POLICY, self._apply, PEOPLE)
        api.add(routes.TEAMS, self._list, PEOPLE)
        api.add(routes.TEAM, self._show, PEOPLE)
        api.add(routes.ADD_TEAM, self._add, PEOPLE)
        api.add(routes.CHANGE_TEAM, self._set, PEOPLE)
        api.add(routes.REMOVE_TEAM, self._remove, PEOPLE)

    def follow_accounts(self) -> None:
        self.economy.follow_accounts(time.time())
        self._changes.notify()

    async def groups_known(self) -> None:
        """Give a new Unix user's groups a moment to be looked up, so that its first job has its team."""
        await self._changes.until(lambda: not self.economy.strangers(), _NEWCOMER_WAIT_S)

    async def keep_lending(self) -> None:
        while True:
            await asyncio.sleep(_LEND_S)
            if self.economy.plan.parts and self._is_writable():
                self.economy.lend(time.time())
                self._journal.save()

    async def follow_groups(self) -> None:
        """New Unix users at once, and everyone every minute. Without an answer, the last one holds."""
        all_due = time.monotonic()
        while True:
            await self._changes.until(self.economy.strangers, max(0, all_due - time.monotonic()))
            users = {self._ledger.members[name].unix_user for name in self.economy.strangers()}
            if time.monotonic() >= all_due:
                users, all_due = self._users(), time.monotonic() + _GROUPS_REFRESH_S
            try:
                await self._learn_groups(users)
            except Unavailable as error:
                log.warning("Teams keep the Unix groups that they had: %s", error.detail)
                await asyncio.sleep(_NEWCOMER_WAIT_S)

    async def _learn_groups(self, users: set[str]) -> None:
        if not (entries := named_groups(self.economy.plan.policy.teams)):
            return
        found = await self._unix.look_up(users, entries)
        self._store.check_writable()
        plan = self.economy.plan
        groups = plan.groups | found.groups
        if groups != plan.groups and entries == named_groups(plan.policy.teams):
            now = time.time()
            self._journal.record_charter(msgspec.structs.replace(self._journal.charter, groups=groups), now)
            self.economy.adopt(self.economy.draft(plan.policy, groups), now)
            self._publish()
            self._changes.notify()

    def _is_writable(self) -> bool:
        try:
            self._store.check_writable()
        except Unavailable:
            return False
        return True

    def _users(self) -> set[str]:
        return {each.unix_user for each in self._ledger.members.values() if each.role in PEOPLE}

    async def _policy(self, call: Call, _: None) -> PolicyInfo:
        plan = self.economy.plan
        info = PolicyInfo(self._journal.charter.revision, plan.policy, to_credits(plan.pool_micros))
        await self._store.commit()
        return info

    async def _list(self, call: Call, _: None) -> list[TeamInfo]:
        infos = [self._info(team) for team in self.economy.plan.policy.teams]
        await self._store.commit()
        return infos

    async def _show(self, call: Call, _: None) -> TeamInfo:
        info = self._info(team_edits.find(self.economy.plan.policy, call.http.match_info["name"]))
        await self._store.commit()
        return info

    def _info(self, team: Team) -> TeamInfo:
        division = self.economy.plan.division
        return TeamInfo(
            **msgspec.structs.asdict(team),
            income=to_credits(division.teams.get(team.name, 0)),
            incomes={name: to_credits(micros) for name, micros in division.draws.get(team.name, {}).items()},
        )

    async def _add(self, call: Call, team: Team) -> Difference:
        return await self._change(call, team, lambda policy: team_edits.with_team(policy, team))

    async def _set(self, call: Call, change: TeamChange) -> Difference:
        name = call.http.match_info["name"]
        return await self._change(call, change, lambda policy: team_edits.with_change(policy, name, change))

    async def _remove(self, call: Call, _: None) -> Difference:
        name = call.http.match_info["name"]
        return await self._change(call, TeamChange(), lambda policy: team_edits.without_team(policy, name))

    async def _apply(self, call: Call, request: PolicyRequest) -> Difference:
        return await self._change(call, request, lambda _: request.policy, request)

    async def _change(
        self,
        call: Call,
        request: msgspec.Struct,
        edit: Callable[[Policy], Policy],
        file: PolicyRequest | None = None,
    ) -> Difference:
        """The edit is made again after the wait for groups, to the policy as it is by then."""
        caller = call.caller
        if caller.role != "admin" and not self.economy.plan.rights.get(caller.name, Rights()).administers:
            raise Forbidden(f"{caller.name} administers no team.", "Ask an administrator.")
        found = Found({}, set(), set())
        try:
            entries = named_groups(checked_policy(edit(self.economy.plan.policy)).teams)
        except TycoonError:
            entries = set()  # Deciding refuses it too, unless it is the repeat of a request that succeeded.
        if entries - named_groups(self.economy.plan.policy.teams):
            found = await self._unix.look_up(self._users(), entries)

        def decide() -> Difference:
            return self._decide(call, checked_policy(edit(self.economy.plan.policy)), found, file)

        key = None if file and file.dry_run else call.key
        what = f"{call.http.method} {call.http.path} ".encode(errors="replace") + digest(request)
        return await self._store.once(key, what, decide, Difference)

    def _decide(self, call: Call, policy: Policy, found: Found, file: PolicyRequest | None) -> Difference:
        caller, old, charter = call.caller, self.economy.plan, self._journal.charter
        groups = _groups_for(policy, old, found)
        new = self.economy.draft(policy, groups)
        only = None if caller.role == "admin" else authority.check_delegated(caller.name, old, new)
        changes = self.economy.income_changes(new).items()
        difference = Difference(
            revision=charter.revision,
            applied=False,
            added=[name for name in new.teams if name not in old.teams],
            removed=[name for name in old.teams if name not in new.teams],
            keys=team_edits.key_changes(old.policy, policy),
            incomes=[IncomeChange(name, *map(to_credits, incomes)) for name, incomes in changes],
            notes=self._notes(policy, found),
        )
        if not (difference.added or difference.removed or difference.keys):
            return difference
        if file and not file.force and (objection := _objection(charter, caller.name, file)):
            if not file.dry_run:
                raise objection
            difference.notes.append(str(objection))
        if file and file.dry_run:
            return difference
        now, made_from = time.time(), file.revision if file else None
        charter = Charter(charter.serial, charter.revision + 1, policy, groups, caller.name, made_from)
        self._journal.record_charter(charter, now)
        self.economy.adopt(new, now, only)
        self._publish()
        self._changes.notify()
        return msgspec.structs.replace(difference, revision=charter.revision, applied=True)

    def _notes(self, policy: Policy, found: Found) -> list[str]:
        members = self._ledger.members
        accounts = named(policy.teams) - named_groups(policy.teams)
        subjects = {
            "There is no account yet for": accounts - members.keys(),
            "Teams pass over the revoked or closed": {
                name for name in accounts & members.keys() if members[name].revoked
            },
            "The bank's machine has no Unix group": found.unknown,
        }
        return [
            f"{subject} {', '.join(sorted(names)[:_NAMES_IN_NOTE])}"
            + (f" and {len(names) - _NAMES_IN_NOTE:,} more." if len(names) > _NAMES_IN_NOTE else ".")
            for subject, names in subjects.items()
            if names
        ]


def _groups_for(policy: Policy, old: Plan, found: Found) -> Groups:
    """What has just been looked up, and for the other groups what was known."""
    entries = named_groups(policy.teams)
    kept = entries - found.asked
    if kept - named_groups(old.policy.teams):
        raise Conflict("Someone else changed the teams at the same moment.", "Ask again.")
    sources = [(each, part) for each, part in [(old.groups, kept), (found.groups, entries - kept)] if part]
    users = set.intersection(*(set(groups) for groups, _ in sources)) if sources else ()
    return {user: sorted(e for groups, part in sources for e in groups[user] if e in part) for user in users}


def _objection(charter: Charter, caller: str, file: PolicyRequest) -> Conflict | None:
    """One person may edit and apply the same export again and again, while nobody else changes anything."""
    is_current = file.revision in (None, charter.revision) or not charter.revision
    if not is_current and (charter.changed_by, charter.made_from) != (caller, file.revision):
        return Conflict(
            f"This was made from revision {file.revision}, and {charter.changed_by} has since made "
            f"revision {charter.revision}.",
            "Export again and repeat your edits, or undo the later changes with --force.",
            code="stale_policy",
        )
    if charter.policy.teams and not file.policy.teams:
        return Conflict(
            "This has no team in it, so it would remove them all.",
            "If you mean that, add --force.",
            code="empty_policy",
        )
    return None
