"""The broker's copy of the bank's keys and balances, so that the bank is not on the path of a job."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_core import routes, tokens
from tycoon_core.errors import Unauthenticated, Unavailable
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.settlement import DirectoryQuery, Standing
from tycoon_core.messages.teams import Rights, Team

_REFRESH_S = 2
_RETRY_S = 0.1
_IN_VAIN_S = 0.1
_CATCH_UP_S = 0.5


class DirectoryCopy:
    def __init__(self, session: Session, transport: AsyncTransport) -> None:
        self._session = session
        self._transport = transport
        self._version = -1
        self._looking_up = asyncio.Lock()
        self._looked_at = self._next_look_at = self._heard_at = 0.0
        self.members: dict[str, Member] = {}
        self.standings: dict[str, Standing] = {}
        self.teams: list[Team] = []
        self.rights: dict[str, Rights] = {}
        self.closed: set[str] = set()
        self.bank_answers = True
        self.on_members: Callable[[], None] = lambda: None
        """Called when a member, a team or a right has changed."""
        self.refreshed = asyncio.Event()

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._heard_at

    async def refresh(self, wait_s: float = 0) -> None:
        query = DirectoryQuery(self._version, wait_s)
        directory = await self._transport.run(self._session.call(tokens.BANK, routes.DIRECTORY, query))
        self.bank_answers = True
        if directory.version < self._version:
            return  # Overtaken by a later reply.
        members_changed, self._version = directory.version != self._version, directory.version
        self.members = {member.name: member for member in directory.members}
        self.standings, self.teams, self.rights = directory.standings, directory.teams, directory.rights
        self.closed, self._heard_at = set(directory.closed), time.monotonic()
        self.refreshed.set()
        if members_changed:
            self.on_members()

    async def fetch(self, wait_s: float = 0) -> None:
        """Refresh, waiting for the bank if need be."""
        while True:
            try:
                return await self.refresh(wait_s)
            except (Unavailable, Unauthenticated) as error:
                # A clock may jump between the making of a token and its check.
                if isinstance(error, Unauthenticated) and error.code != "token_expired":
                    raise
                self.bank_answers = False
                await asyncio.sleep(_RETRY_S)

    async def follow(self) -> None:
        """A changed member arrives at once; balances every few seconds."""
        while True:
            await self.fetch(_REFRESH_S)

    async def authenticate(self, token: str) -> Member:
        try:
            return self._check(token)
        except Unauthenticated as refusal:
            code = refusal.code
        # The account may have been opened, or its key replaced, an instant ago.
        if code == "unknown_account":
            await self._look_up()
        elif code in ("revoked", "bad_signature"):
            await self.catch_up()
        return self._check(token)

    async def authenticate_watcher(self, token: str) -> Member:
        """The dashboard's token will do as well as the broker's."""
        try:
            return await self.authenticate(token)
        except Unauthenticated as refusal:
            if refusal.code != "wrong_audience":
                raise
            try:
                return self._check(token, routes.DASHBOARD_AUDIENCE)
            except Unauthenticated as second:
                raise (refusal if second.code == refusal.code else second) from None

    async def catch_up(self) -> None:
        """Ask the bank for what may have changed an instant ago, but do not depend on it."""
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._look_up(), _CATCH_UP_S)

    async def _look_up(self) -> None:
        """A forged token causes one too, so callers share them, and one in vain delays the next."""
        clock = asyncio.get_running_loop().time
        asked_at = clock()
        async with self._looking_up:
            if self._looked_at <= asked_at:
                await asyncio.sleep(self._next_look_at - clock())
                began, version = clock(), self._version
                await self.refresh()
                self._looked_at = began
                self._next_look_at = clock() + _IN_VAIN_S * (version == self._version)

    def _check(self, token: str, audience: str = tokens.BROKER) -> Member:
        return tokens.authenticate(token, self._session.cluster, audience, self.members, self._session.now())
