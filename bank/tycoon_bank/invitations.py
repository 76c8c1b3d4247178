"""The rules of invitations. Like the ledger's, each checks everything before it changes anything."""

from collections.abc import Callable

import msgspec

from tycoon_bank.ledger import Ledger
from tycoon_core import signing
from tycoon_core.errors import Conflict, Forbidden, InvalidInput, NotFound, Unauthenticated
from tycoon_core.messages.accounts import Member, NewAccount
from tycoon_core.messages.invitations import (
    InvitationInfo,
    InvitationRequest,
    InvitationState,
    Redemption,
    Succession,
)
from tycoon_core.tls import fingerprint
from tycoon_core.tokens import host_principal
from tycoon_core.units import format_duration

_KEPT_S = 30 * 86400
"""How long after its expiry an invitation is remembered, to be listed and to explain a refusal."""
_ID_CHARS = 10
_ASK_AGAIN = "Ask an administrator for a new one."


class Invitation(signing.Signable, frozen=True, tag="tycoon.invitation.v1"):
    """`digest` is the SHA-256 of the secret. `used_by` maps a digest of the keys to the name they got."""

    digest: str
    request: InvitationRequest
    invited_by: str
    expires_at: float
    opens_account: bool
    used_by: dict[str, str] = msgspec.field(default_factory=dict)
    withdrawn: bool = False

    @property
    def id(self) -> str:
        return self.digest[:_ID_CHARS]

    def state(self, now: float) -> InvitationState:
        if len(self.used_by) >= self.request.uses:
            return "used"
        if self.withdrawn:
            return "withdrawn"
        return "open" if now < self.expires_at else "expired"

    def info(self, now: float) -> InvitationInfo:
        return InvitationInfo(
            id=self.id,
            kind=self.request.kind,
            name=self.request.name,
            state=self.state(now),
            invited_by=self.invited_by,
            expires_at=self.expires_at,
            uses=self.request.uses,
            used_by=list(self.used_by.values()),
            replaces_key=self.request.kind == "person" and not self.opens_account,
        )


class Invitations:
    """Rules add what they change or delete to `touched`; whoever stores them takes it from there."""

    def __init__(self, ledger: Ledger, stored: list[Invitation]) -> None:
        self._ledger = ledger
        self.by_digest = {invitation.digest: invitation for invitation in stored}
        self.touched: set[str] = set()

    def issue(self, request: InvitationRequest, secret: str, invited_by: str, now: float) -> Invitation:
        opens_account = request.kind == "person" and request.name not in self._ledger.members
        if request.kind == "host" and request.name:
            self._check_vacant(request.name, None)
        if request.balance is not None and not opens_account:
            raise Conflict(
                f"{request.name} has an account already, so it gets no opening balance.",
                "Leave the balance out; `tycoon transfer` gives credits.",
                code="account_exists",
            )
        return self._put(
            Invitation(_digest(secret), request, invited_by, now + request.life_s, opens_account)
        )

    def check(self, secret: str, redemption: Redemption, now: float) -> tuple[Invitation, str]:
        """The invitation, and the name under which it admits the caller."""
        invitation = self.by_digest.get(_digest(secret))
        if invitation is None:
            raise Unauthenticated(
                "The cluster knows no such invitation; it may have expired long ago.",
                _ASK_AGAIN,
                code="unknown_invitation",
            )
        request = invitation.request
        if name := invitation.used_by.get(_keys_digest(redemption)):
            member = self._ledger.members[host_principal(name) if request.kind == "host" else name]
            if member.public_key == redemption.public_key:
                return invitation, name
            raise Conflict(
                f"The invitation was used for {name}, whose key has since been revoked or replaced.",
                _ASK_AGAIN,
                code="invitation_used",
            )
        if (state := invitation.state(now)) != "open":
            causes = {
                "used": "has already been used",
                "withdrawn": "has been withdrawn",
                "expired": f"expired {format_duration(max(0, now - invitation.expires_at))} ago",
            }
            raise Conflict(f"The invitation {causes[state]}.", _ASK_AGAIN, code=f"invitation_{state}")
        if not (name := request.name or redemption.name):
            raise InvalidInput("This invitation is for a host, which must give its name.")
        if redemption.name not in (None, name):
            raise Conflict(f"The invitation is for {name}, not {redemption.name}.", code="wrong_name")
        if request.kind == "host":
            self._check_vacant(name, redemption)
        elif invitation.opens_account and name in self._ledger.members:
            raise Conflict(
                f"An account {name!r} has been opened since this invitation was made.",
                _ASK_AGAIN,
                code="account_exists",
            )
        return invitation, name

    def redeem(self, invitation: Invitation, name: str, redemption: Redemption, now: float) -> None:
        """Call with what `check` has just returned."""
        request, key, keys_digest = invitation.request, redemption.public_key, _keys_digest(redemption)
        if keys_digest in invitation.used_by:
            return
        if request.kind == "host":
            self._ledger.enrol(Member(host_principal(name), "host", key), now)
        elif invitation.opens_account:
            settings = msgspec.structs.asdict(request.change(key))
            self._ledger.open_account(NewAccount(name=name, balance=request.balance, **settings), now)
        else:
            self._ledger.change_account(name, request.change(key), now)
        self._put(msgspec.structs.replace(invitation, used_by=invitation.used_by | {keys_digest: name}))

    def withdraw(self, id_or_name: str, now: float) -> list[Invitation]:
        def matches(invitation: Invitation) -> bool:
            return id_or_name in (invitation.id, invitation.request.name)

        self.withdraw_where(matches, now)
        found = list(filter(matches, self.by_digest.values()))
        if not found:
            raise NotFound(
                f"No invitation has the id or name {id_or_name[:80]!r}.",
                "See `tycoon invite --list`.",
                code="unknown_invitation",
            )
        return found

    def withdraw_where(self, matches: Callable[[Invitation], bool], now: float) -> list[str]:
        """The ids of those that were open."""
        doomed = [each for each in self.by_digest.values() if matches(each) and each.state(now) == "open"]
        return [self._put(msgspec.structs.replace(each, withdrawn=True)).id for each in doomed]

    def forget_old(self, now: float) -> None:
        for digest in [digest for digest, each in self.by_digest.items() if now > each.expires_at + _KEPT_S]:
            del self.by_digest[digest]
            self.touched.add(digest)

    def _check_vacant(self, name: str, redemption: Redemption | None) -> None:
        wanted = host_principal(name).lower()  # Selectors take no notice of letter case.
        members = self._ledger.members.values()
        holder = next((each for each in members if each.name.lower() == wanted and not each.revoked), None)
        if holder and not (redemption and _succeeds(holder, redemption)):
            raise Conflict(
                f"A host named {name} is in the cluster already.",
                f"Choose another name{' with --name' if redemption else ''}. "
                f"If that host is gone, `tycoon revoke --host {name}` frees its name.",
                code="host_exists",
            )

    def _put(self, invitation: Invitation) -> Invitation:
        self.by_digest[invitation.digest] = invitation
        self.touched.add(invitation.digest)
        return invitation


def _succeeds(holder: Member, redemption: Redemption) -> bool:
    if redemption.succession is None:
        return False
    try:
        return signing.verify(redemption.succession, Succession, holder.public_key) == Succession(
            redemption.public_key
        )
    except Forbidden:
        return False


def _digest(secret: str) -> str:
    return fingerprint(secret.encode(errors="replace")).hex()


def _keys_digest(redemption: Redemption) -> str:
    """With the TLS key, so that a repeat never gets a certificate that the first request did not."""
    return fingerprint(redemption.public_key + (redemption.tls_key or "").encode()).hex()[:32]
