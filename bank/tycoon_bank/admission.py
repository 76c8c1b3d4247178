"""The routes that let people and hosts in and out.

Invitations are stored under the bank's signature, so access to Redis is not enough to add one.
"""

import hmac
import logging
import secrets
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from tycoon_bank.balances import held_book
from tycoon_bank.invitations import Invitation, Invitations
from tycoon_bank.ledger import Ledger
from tycoon_core import routes, signing, tickets, tls, tokens
from tycoon_core.errors import Conflict, Forbidden, InvalidInput
from tycoon_core.messages.accounts import ClosingRequest, Closure
from tycoon_core.messages.invitations import (
    InvitationInfo,
    InvitationRequest,
    Kind,
    NewInvitation,
    Redemption,
    Revocation,
    Welcome,
)
from tycoon_core.money import to_credits
from tycoon_core.service.store import Store
from tycoon_core.service.web import Api, Call, digest

log = logging.getLogger(__name__)
_SECRET_BYTES = 16


class Entrance(NamedTuple):
    """Where newcomers reach the head's services. A cluster on loopback has no `authority`."""

    cluster: str
    urls: dict[str, str]
    authority: tls.Credentials | None


async def read_invitations(store: Store, bank_key: bytes) -> list[Invitation]:
    found = []
    for data in await store.read("HVALS", "invitations"):
        try:
            signed = msgspec.msgpack.decode(data, type=signing.Signed)
            found.append(signing.verify(signed, Invitation, bank_key))
        except (ValueError, Forbidden) as error:
            log.warning("A stored invitation is ignored: %s", error)
    return found


class Admission:
    """`record_members` queues the ledger's new entries and publishes the changed keys."""

    def __init__(
        self,
        entrance: Entrance,
        key: signing.Key,
        founders: Collection[str],
        store: Store,
        ledger: Ledger,
        stored: list[Invitation],
        record_members: Callable[[], None],
    ) -> None:
        self._entrance = entrance
        self._key = key
        self._founders = founders
        self._store = store
        self._ledger = ledger
        self._invitations = Invitations(ledger, stored)
        self._record_members = record_members

    def add_to(self, api: Api) -> None:
        api.add(routes.INVITE, self._invite, ("admin",))
        api.add(routes.INVITATIONS, self._list, ("admin",))
        api.add(routes.WITHDRAW, self._withdraw, ("admin",))
        api.add(routes.REVOKE_ACCOUNT, lambda call, _: self._revoke(call, "person"), ("admin",))
        api.add(routes.REVOKE_HOST, lambda call, _: self._revoke(call, "host"), ("admin",))
        api.add(routes.CLOSE_ACCOUNT, self._close, ("admin",))
        api.add_for_guests(routes.REDEEM, self._redeem)

    def check_not_founder(self, principal: str, hint: str = "") -> None:
        if principal in self._founders:
            raise Conflict(
                f"{principal} starts and stops with this cluster, so it keeps its key."
                if principal.startswith(tokens.host_principal(""))
                else f"{principal} starts and stops this cluster, so it keeps its key and its role.",
                hint,
            )

    def withdraw_those_by(self, name: str) -> None:
        """Whoever has lost the right to invite, or a key that had it, must leave no way back in."""
        self._invitations.withdraw_where(lambda each: each.invited_by == name, time.time())
        self._record()

    def _record(self) -> None:
        if self._ledger.entries:
            self._record_members()
        invitations = self._invitations
        while invitations.touched:
            field = invitations.touched.pop()
            if invitation := invitations.by_digest.get(field):
                signed = msgspec.msgpack.encode(self._key.sign(invitation))
                self._store.write("HSET", "invitations", field, signed)
            else:
                self._store.write("HDEL", "invitations", field)

    async def _invite(self, call: Call, request: InvitationRequest) -> NewInvitation:
        # Derived from the idempotency key, so that a repeat gets the same token though none is stored.
        seed = f"invitation {call.key or secrets.token_hex()}".encode()
        secret = hmac.digest(self._key.secret, seed, "sha256")[:_SECRET_BYTES]

        def decide() -> InvitationInfo:
            now = time.time()
            if request.kind == "person" and request.name:
                hint = f"To use it on another machine, run `tycoon account export {request.name}`."
                self.check_not_founder(request.name, hint)
            invitation = self._invitations.issue(request, secret.hex(), call.caller.name, now)
            self._invitations.forget_old(now)
            self._record()
            return invitation.info(now)

        info = await self._store.once(call.key, digest(request), decide, InvitationInfo)
        cluster, urls, authority = self._entrance
        pin = tls.fingerprint(authority.certificate.encode()) if authority else None
        ticket = tickets.Ticket(
            request.kind, request.name, cluster, urls[tokens.BROKER], urls[tokens.BANK], pin, secret
        )
        return NewInvitation(
            **msgspec.structs.asdict(info), token=tickets.to_text(ticket), local_only=authority is None
        )

    async def _report(self, invitations: Collection[Invitation]) -> list[InvitationInfo]:
        infos = [each.info(time.time()) for each in sorted(invitations, key=lambda each: each.expires_at)]
        await self._store.commit()
        return infos

    async def _list(self, call: Call, _: None) -> list[InvitationInfo]:
        return await self._report(self._invitations.by_digest.values())

    async def _withdraw(self, call: Call, _: None) -> list[InvitationInfo]:
        self._store.check_writable()
        found = self._invitations.withdraw(call.http.match_info["name"], time.time())
        self._record()
        return await self._report(found)

    async def _redeem(self, secret: str, redemption: Redemption) -> Welcome:
        self._store.check_writable()
        now, authority = time.time(), self._entrance.authority
        invitation, name = self._invitations.check(secret, redemption, now)
        welcome = Welcome(name, self._entrance.urls, self._key.public)
        if invitation.request.kind == "host" and authority:
            from tycoon_core import certificates  # Slow to import, and most clusters never need it.

            if redemption.tls_key is None:
                raise InvalidInput("This cluster speaks TLS, so a host must send its `tls_key`.")
            welcome.certificate = certificates.certify(
                authority, tokens.host_principal(name), redemption.tls_key
            )
        self._invitations.redeem(invitation, name, redemption, now)
        self._record()
        await self._store.commit()
        return welcome

    async def _revoke(self, call: Call, kind: Kind) -> Revocation:
        name, now = call.http.match_info["name"], time.time()
        principal = tokens.host_principal(name) if kind == "host" else name
        self._store.check_writable()
        member = self._ledger.host(principal) if kind == "host" else self._ledger.person(name).member
        self.check_not_founder(principal)
        returned_micros = self._ledger.revoke(member, now)
        withdrawn = self._shut_out(kind, name, principal, now)
        await self._store.commit()
        return Revocation(kind, name, to_credits(returned_micros), withdrawn)

    async def _close(self, call: Call, request: ClosingRequest) -> Closure:
        name, ledger = call.http.match_info["name"], self._ledger

        def decide() -> Closure:
            now = time.time()
            self.check_not_founder(name)
            if name == call.caller.name:
                raise Conflict("Another administrator must close your account.")
            hosts = [host.partition(":")[2] for host, owner in ledger.owners().items() if owner == name]
            moved = to_credits(ledger.close_account(name, request.to, now))
            held = to_credits(ledger.books[held_book(name)])
            return Closure(name, request.to, moved, held, hosts, self._shut_out("person", name, name, now))

        what = f"close {name} ".encode(errors="replace") + digest(request)
        return await self._store.once(call.key, what, decide, Closure)

    def _shut_out(self, kind: Kind, name: str, principal: str, now: float) -> list[str]:
        """Withdraw the invitations for or by someone whose key has gone, and record it all."""
        withdrawn = self._invitations.withdraw_where(
            lambda each: (
                (each.request.kind, each.request.name) == (kind, name) or each.invited_by == principal
            ),
            now,
        )
        self._record()
        return withdrawn
