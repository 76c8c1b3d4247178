"""The two clients. Each only chooses how the shared operations are carried out."""

import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from tycoon.amounts import Duration
from tycoon.job import AsyncJob, Job
from tycoon.operations import Operations
from tycoon.session import Steps
from tycoon.submission import Options, Word
from tycoon.transport import Transport
from tycoon_core import tokens
from tycoon_core.messages.events import ChangesQuery, Event
from tycoon_core.messages.jobs import Output, OutputQuery

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._transport.run(operation(self._operations, *args, **kwargs))

    return method


def _awaiting(
    operation: Callable[Concatenate[Operations, P], Steps[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transport.run(operation(self._operations, *args, **kwargs))

    return method


class _BaseClient:
    def __init__(self, home: str | os.PathLike[str] | None, account: str | None) -> None:
        self._operations = Operations(home, account)
        self.account = self._operations.session.name

    def token(self, audience: str = tokens.BROKER, life: Duration = tokens.DEFAULT_LIFE_S) -> str:
        """A bearer token for `broker`, `bank` or `host:NAME`."""
        return self._operations.token(audience, life)


class Client(_BaseClient):
    """A blocking client, safe to share between threads.

    `home` defaults to TYCOON_HOME, and `account` picks one of the identities saved there.
    """

    def __init__(self, *, home: str | os.PathLike[str] | None = None, account: str | None = None) -> None:
        super().__init__(home, account)
        self._transport = Transport(self._operations.own_ports())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Jobs go on."""
        self._transport.close()

    def submit(self, command: Sequence[Word] = (), **options: Unpack[Options]) -> Job:
        """Run a command. When this returns, the job is on the broker's disk."""
        return Job(self, self._transport.run(self._operations.submit(command, **options)))

    def job(self, job_id: int) -> Job:
        """A handle on a job that was submitted earlier."""
        return Job(self, self.show(job_id))

    def output(
        self, job_id: int, *, follow: bool = False, task: int | None = None, attempt: int | None = None
    ) -> Iterator[Output]:
        """A job's exact bytes, piece by piece. With `follow`, until it ends."""
        page, first = None, OutputQuery(task=task, attempt=attempt, follow=follow)
        while page := self._transport.run(self._operations.output_page(job_id, first, page)):
            yield from page.pieces

    def events(
        self, *, everyone: bool = False, hosts: bool = True, present: bool = True, follow: bool = True
    ) -> Iterator[Event]:
        """Your jobs or `everyone`'s, and the `hosts`: as they are at `present`, and then as they change.

        What changes twice before it is read comes once. It outlasts a broker's restart, after a `reset`.
        """
        page, first = None, ChangesQuery(everyone=everyone, hosts=hosts, present=present)
        while page := self._transport.run(self._operations.event_page(first, page, follow)):
            yield from page.events

    show = _blocking(Operations.show)
    jobs = _blocking(Operations.jobs)
    set_bid = _blocking(Operations.set_bid)
    wait = _blocking(Operations.wait)
    cancel = _blocking(Operations.cancel)
    logs = _blocking(Operations.logs)
    send_input = _blocking(Operations.send_input)
    tasks = _blocking(Operations.tasks)
    rerun = _blocking(Operations.rerun)
    why = _blocking(Operations.why)
    outlook = _blocking(Operations.outlook)
    steer = _blocking(Operations.steer)
    hosts = _blocking(Operations.hosts)
    host = _blocking(Operations.host)
    change_host = _blocking(Operations.change_host)
    drain = _blocking(Operations.drain)
    prices = _blocking(Operations.prices)
    scheduler = _blocking(Operations.scheduler)
    quote = _blocking(Operations.quote)
    balance = _blocking(Operations.balance)
    arrears = _blocking(Operations.arrears)
    statement = _blocking(Operations.statement)
    transfer = _blocking(Operations.transfer)
    transfer_many = _blocking(Operations.transfer_many)
    audit = _blocking(Operations.audit)
    accounts = _blocking(Operations.accounts)
    add_account = _blocking(Operations.add_account)
    change_account = _blocking(Operations.change_account)
    invite = _blocking(Operations.invite)
    invite_host = _blocking(Operations.invite_host)
    invitations = _blocking(Operations.invitations)
    withdraw_invitation = _blocking(Operations.withdraw_invitation)
    revoke = _blocking(Operations.revoke)
    revoke_host = _blocking(Operations.revoke_host)
    close_account = _blocking(Operations.close_account)
    owners = _blocking(Operations.owners)
    set_owner = _blocking(Operations.set_owner)
    teams = _blocking(Operations.teams)
    team = _blocking(Operations.team)
    add_team = _blocking(Operations.add_team)
    change_team = _blocking(Operations.change_team)
    remove_team = _blocking(Operations.remove_team)
    stop_team = _blocking(Operations.stop_team)
    start_team = _blocking(Operations.start_team)
    policy = _blocking(Operations.policy)
    export_teams = _blocking(Operations.export_teams)
    apply_teams = _blocking(Operations.apply_teams)
    usage = _blocking(Operations.usage)


class AsyncClient(_BaseClient):
    """`Client` for asyncio: the same methods, awaited."""

    def __init__(self, *, home: str | os.PathLike[str] | None = None, account: str | None = None) -> None:
        # aiohttp takes longer to import than a command runs.
        from tycoon.async_transport import AsyncTransport

        super().__init__(home, account)
        self._transport = AsyncTransport(self._operations.own_ports())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def submit(self, command: Sequence[Word] = (), **options: Unpack[Options]) -> AsyncJob:
        return AsyncJob(self, await self._transport.run(self._operations.submit(command, **options)))

    async def job(self, job_id: int) -> AsyncJob:
        return AsyncJob(self, await self.show(job_id))

    async def output(
        self, job_id: int, *, follow: bool = False, task: int | None = None, attempt: int | None = None
    ) -> AsyncIterator[Output]:
        page, first = None, OutputQuery(task=task, attempt=attempt, follow=follow)
        while page := await self._transport.run(self._operations.output_page(job_id, first, page)):
            for piece in page.pieces:
                yield piece

    async def events(
        self, *, everyone: bool = False, hosts: bool = True, present: bool = True, follow: bool = True
    ) -> AsyncIterator[Event]:
        page, first = None, ChangesQuery(everyone=everyone, hosts=hosts, present=present)
        while page := await self._transport.run(self._operations.event_page(first, page, follow)):
            for event in page.events:
                yield event

    show = _awaiting(Operations.show)
    jobs = _awaiting(Operations.jobs)
    set_bid = _awaiting(Operations.set_bid)
    wait = _awaiting(Operations.wait)
    cancel = _awaiting(Operations.cancel)
    logs = _awaiting(Operations.logs)
    send_input = _awaiting(Operations.send_input)
    tasks = _awaiting(Operations.tasks)
    rerun = _awaiting(Operations.rerun)
    why = _awaiting(Operations.why)
    outlook = _awaiting(Operations.outlook)
    steer = _awaiting(Operations.steer)
    hosts = _awaiting(Operations.hosts)
    host = _awaiting(Operations.host)
    change_host = _awaiting(Operations.change_host)
    drain = _awaiting(Operations.drain)
    prices = _awaiting(Operations.prices)
    scheduler = _awaiting(Operations.scheduler)
    quote = _awaiting(Operations.quote)
    balance = _awaiting(Operations.balance)
    arrears = _awaiting(Operations.arrears)
    statement = _awaiting(Operations.statement)
    transfer = _awaiting(Operations.transfer)
    transfer_many = _awaiting(Operations.transfer_many)
    audit = _awaiting(Operations.audit)
    accounts = _awaiting(Operations.accounts)
    add_account = _awaiting(Operations.add_account)
    change_account = _awaiting(Operations.change_account)
    invite = _awaiting(Operations.invite)
    invite_host = _awaiting(Operations.invite_host)
    invitations = _awaiting(Operations.invitations)
    withdraw_invitation = _awaiting(Operations.withdraw_invitation)
    revoke = _awaiting(Operations.revoke)
    revoke_host = _awaiting(Operations.revoke_host)
    close_account = _awaiting(Operations.close_account)
    owners = _awaiting(Operations.owners)
    set_owner = _awaiting(Operations.set_owner)
    teams = _awaiting(Operations.teams)
    team = _awaiting(Operations.team)
    add_team = _awaiting(Operations.add_team)
    change_team = _awaiting(Operations.change_team)
    remove_team = _awaiting(Operations.remove_team)
    stop_team = _awaiting(Operations.stop_team)
    start_team = _awaiting(Operations.start_team)
    policy = _awaiting(Operations.policy)
    export_teams = _awaiting(Operations.export_teams)
    apply_teams = _awaiting(Operations.apply_teams)
    usage = _awaiting(Operations.usage)
