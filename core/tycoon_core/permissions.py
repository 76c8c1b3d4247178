"""Who may do what to a job, and when. The broker and the hosts apply the same rules."""

from tycoon_core.errors import Conflict, Forbidden
from tycoon_core.messages.accounts import Member
from tycoon_core.messages.status import Status
from tycoon_core.messages.terms import Terms


def check_may_spend(caller: Member, terms: Terms, action: str) -> None:
    """Not even an administrator may spend the owner's credits."""
    if caller.name != terms.owner:
        raise Forbidden(f"Job {terms.id} belongs to {terms.owner}, and only its owner may {action}.")


def check_may_bid(caller: Member, terms: Terms, status: Status) -> None:
    check_may_spend(caller, terms, "bid on it")
    if status.finished:
        raise Conflict(f"Job {terms.id} has already ended ({status.state}).", code="job_finished")


def check_may_manage(caller: Member, terms: Terms, action: str) -> None:
    if caller.name != terms.owner and caller.role != "admin":
        raise Forbidden(
            f"Job {terms.id} belongs to {terms.owner}; only its owner or an administrator may {action} it."
        )


def check_may_see_account(caller: Member, name: str) -> None:
    if name != caller.name and caller.role != "admin":
        raise Forbidden("Only its owner or an administrator may see an account.")
