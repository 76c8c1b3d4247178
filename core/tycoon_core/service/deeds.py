"""The calls that get a line in the log, which says who made them."""

from collections.abc import Mapping
from typing import Any

from tycoon_core import routes
from tycoon_core.service import logs

EVENTS: dict[routes.Route[Any], str] = {
    routes.OPEN_ACCOUNT: "account_opened",
    routes.CHANGE_ACCOUNT: "account_changed",
    routes.CLOSE_ACCOUNT: "account_closed",
    routes.REVOKE_ACCOUNT: "account_revoked",
    routes.INVITE: "invitation_made",
    routes.WITHDRAW: "invitation_withdrawn",
    routes.REDEEM: "invitation_used",
    routes.APPLY_POLICY: "policy_applied",
    routes.ADD_TEAM: "team_added",
    routes.CHANGE_TEAM: "team_changed",
    routes.REMOVE_TEAM: "team_removed",
    routes.CHANGE_HOST: "host_changed",
    routes.SET_OWNER: "host_owner_set",
    routes.REVOKE_HOST: "host_revoked",
    routes.CANCEL: "job_cancel_asked",
}
_TOLD = (
    *("name", "kind", "uses", "unix_user", "income", "savings_cap", "balance", "admin", "to", "owner"),
    *("draining", "evict", "labels", "dedicated", "allowed", "settings", "add", "remove", "weights"),
)
"""Only these of a request's fields, so that a new one cannot bring a secret into the log."""


def note(
    route: routes.Route[Any], by: str | None, path: Mapping[str, str], request: object, reply: object
) -> None:
    """After the call has succeeded. A guest is who the reply says it has become."""
    if getattr(request, "dry_run", False):
        return
    fields = {name: value for name in _TOLD if (value := getattr(request, name, None)) not in (None, {})}
    if by is None:
        by = fields["name"] = getattr(reply, "name", "")
    if getattr(request, "public_key", None):
        fields["new_key"] = True
    if "name" in path:
        fields["name"] = path["name"]
    if "id" in path:
        fields["job"] = int(path["id"])
    subject = fields.get("name", fields.get("job", ""))
    what = f"{EVENTS[route].replace('_', ' ').capitalize()} by {by}"
    logs.event(EVENTS[route], f"{what}: {subject}." if subject else f"{what}.", by=by, **fields)
