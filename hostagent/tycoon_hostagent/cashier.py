"""Keeps each account's purse filled through the broker, and claims what has been charged from the bank."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tycoon.async_transport import AsyncTransport
from tycoon.session import Session
from tycoon_core import routes, tokens
from tycoon_core.errors import Conflict, Forbidden, TycoonError
from tycoon_core.messages import link
from tycoon_core.service.tasks import Changes
from tycoon_core.signing import Key
from tycoon_hostagent.purse import Purse, Tab
from tycoon_hostagent.state import StateFile

log = logging.getLogger(__name__)

_ASK_AGAIN_S = 2
_ASK_FOR_ARREARS_S = 5
_LINGER_S = 2
"""How long vouchers stay after an account's last job, in case another follows."""
_CLAIM_EVERY_S, _CLAIM_AT_LEAST_EVERY_S = 10, 300
_HOSTS_CLAIMING_A_SECOND = 10
_ROUND_S = 1
_CLAIM_TIMEOUT_S = 5


@dataclass
class _Activity:
    active_at: float
    asked_at: float = float("-inf")
    rate_micros: int = 0
    awaiting_reply: bool = False
    refused: bool = False
    """The bank itself said that there is nothing more to hold."""
    in_arrears: bool = False
    """The bank's last answer left rent unpaid."""


class Cashier:
    def __init__(
        self,
        state: StateFile,
        session: Session,
        transport: AsyncTransport,
        key: Key,
        bank_key: bytes,
        send: Callable[[link.FundsWanted], None],
    ) -> None:
        self._state = state
        self._session = session
        self._transport = transport
        self._key = key
        self._bank_key = bank_key
        self._send = send
        self._purses = {purse.account: purse for purse in state.load(Purse)}
        self._activity = {
            account: _Activity(
                time.monotonic(), refused=purse.broke, in_arrears=purse.broke and bool(purse.arrears_micros)
            )
            for account, purse in self._purses.items()
        }
        self._urgent: set[str] = set()
        self._changes = Changes()
        self._claim_every_s: float = _CLAIM_EVERY_S

    def note_hosts(self, count: int) -> None:
        """Each claim is an entry in the journal, so in a large cluster every host claims less often."""
        self._claim_every_s = min(
            max(_CLAIM_EVERY_S, count / _HOSTS_CLAIMING_A_SECOND), _CLAIM_AT_LEAST_EVERY_S
        )

    def left_micros(self, account: str) -> int:
        return purse.left_micros if (purse := self._purses.get(account)) else 0

    def is_broke(self, account: str) -> bool:
        """As opposed to cut off from the bank."""
        return account in self._activity and self._activity[account].refused

    def charge(self, account: str, job: int, micros: int) -> int:
        purse = self._purses.get(account)
        if purse is None or not micros:
            return 0
        self._state.touch(purse)
        return purse.charge(job, micros)

    def owe(self, account: str, job: int, micros: int) -> None:
        if micros:
            self._state.touch(purse := self._purse(account))
            purse.owe(job, micros)

    def arrears_micros(self) -> dict[str, int]:
        """Of accounts that are broke, rather than waiting for a voucher."""
        owing = (purse for purse in self._purses.values() if purse.arrears_micros)
        return {
            purse.account: sum(purse.arrears_micros.values())
            for purse in owing
            if self._activity[purse.account].in_arrears
        }

    def _purse(self, account: str) -> Purse:
        if account not in self._purses:
            self._purses[account], self._activity[account] = Purse(account), _Activity(time.monotonic())
            self._changes.notify()
        return self._purses[account]

    def provide(self, rates_micros: Mapping[str, int]) -> None:
        """Ask for vouchers ahead of need, given each account's bids."""
        now, cluster_now = time.monotonic(), self._session.now()
        for account, rate_micros in rates_micros.items():
            purse, activity = self._purse(account), self._activity[account]
            activity.active_at = now
            purse.expire(cluster_now)
            sharply_raised = rate_micros > 2 * activity.rate_micros and not activity.awaiting_reply
            if (sharply_raised or now - activity.asked_at > _ASK_AGAIN_S) and purse.runs_low(
                rate_micros, cluster_now
            ):
                activity.rate_micros = rate_micros
                self._ask(purse)

    def _ask(self, purse: Purse) -> None:
        activity = self._activity[purse.account]
        activity.asked_at, activity.awaiting_reply = time.monotonic(), True
        purse.awaited = purse.awaited or secrets.token_hex(16)
        # Stored first: whatever is lost on the way, asking again by this id finds the held funds.
        if self._state.save(purse):
            self._send(link.FundsWanted(purse.account, purse.awaited))

    def on_funds(self, funds: link.Funds) -> None:
        purse = self._purses.get(funds.account)
        # A slow broker is asked twice, and answers twice.
        if purse is None or any(tab.voucher.id == funds.id for tab in purse.tabs):
            return
        activity = self._activity[funds.account]
        activity.awaiting_reply, activity.refused = False, funds.bank_answered
        if funds.voucher:
            try:
                purse.accept(funds.voucher, self._bank_key, self._session.name, self._session.now())
            except Forbidden as refusal:
                log.warning("Refused a voucher for %s: %s", funds.account, refusal)
        elif funds.bank_answered and funds.id == purse.awaited:
            purse.awaited = None
        if funds.bank_answered:
            activity.in_arrears = bool(purse.arrears_micros)
            purse.broke = activity.in_arrears or not funds.voucher
        self._state.save(purse)

    async def settle_now(self, account: str, timeout_s: float) -> None:
        """Claim at once, so that the account's statement is complete by the time its job is seen to end."""
        self._urgent.add(account)
        self._changes.notify()
        if purse := self._purses.get(account):
            owed = [(tab, tab.total_micros) for tab in purse.tabs]
            await self._changes.until(
                lambda: all(tab.claimed_micros >= total for tab, total in owed), timeout_s
            )

    async def run(self) -> None:
        claimed_at = time.monotonic()
        while True:
            await self._changes.until(lambda: self._purses, None)
            await self._changes.until(lambda: self._urgent, _ROUND_S)
            now = time.monotonic()
            due, self._urgent = self._urgent, set()
            if now - claimed_at > self._claim_every_s:
                due, claimed_at = set(self._purses), now
            purses = (each for each in self._purses.values() if each.account in due or self._has_chores(each))
            await asyncio.gather(*(self._tend(purse, purse.account in due) for purse in purses))

    async def close(self, busy_accounts: set[str]) -> None:
        for account, activity in self._activity.items():
            activity.active_at = time.monotonic() if account in busy_accounts else float("-inf")
        await asyncio.gather(*(self._tend(purse, True) for purse in self._purses.values()))

    def _is_idle(self, purse: Purse) -> bool:
        return time.monotonic() - self._activity[purse.account].active_at > _LINGER_S

    def _has_chores(self, purse: Purse) -> bool:
        return bool(purse.arrears_micros) or self._is_idle(purse) or any(tab.closed for tab in purse.tabs)

    async def _tend(self, purse: Purse, claim_due: bool) -> None:
        activity, idle = self._activity[purse.account], partial(self._is_idle, purse)
        if idle():
            purse.close()
        # Jobs that bid nothing keep an account active, yet never make its purse run low.
        dunning = purse.arrears_micros and time.monotonic() - activity.asked_at > _ASK_FOR_ARREARS_S
        if dunning or (idle() and purse.awaited):
            self._ask(purse)
        for tab in list(purse.tabs):
            if tab.closed or (claim_due and tab.claimed_micros < tab.total_micros):
                await self._claim(purse, tab)
        if idle() and not (purse.tabs or purse.awaited or purse.arrears_micros):
            del self._purses[purse.account], self._activity[purse.account]
            self._state.delete(purse)
            self._state.commit()

    async def _claim(self, purse: Purse, tab: Tab) -> None:
        claim, total_micros = tab.claim(), tab.total_micros
        # After a power cut, a host that forgot what it had been paid would charge it to the budget again.
        is_new = total_micros > tab.claimed_micros
        if not self._state.save(purse) or (is_new and not await self._state.sync()):
            return
        try:
            await self._transport.run(
                self._session.call(
                    tokens.BANK, routes.CLAIM, self._key.sign(claim), timeout_s=_CLAIM_TIMEOUT_S
                )
            )
            gone = claim.final
        except Conflict as refusal:
            if refusal.code == "voucher_expired":
                # The bank closes it within a minute, unless its clock was wrong and is put right first.
                tab.closed = True
                return
            gone = refusal.code != "already_paid"
        except TycoonError as error:
            log.debug("A claim must wait: %s", error)
            return
        tab.claimed_micros = total_micros
        if gone:
            purse.tabs.remove(tab)
        self._state.save(purse)
        self._changes.notify()
