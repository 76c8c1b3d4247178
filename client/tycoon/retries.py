"""Whether a call that has failed is tried again, at which head, and what its caller is told in the end.

A round tries each head once. A call that may have been applied never ends in an error that says it was not.
"""

import time

import msgspec

from tycoon_core import heads
from tycoon_core.errors import TooMany, TycoonError, Unauthenticated, Unavailable

OUTAGE_S = 600
"""The patience of a wait that is under way, with a broker that is down."""
_RECOVERY_S = 5
"""How long a call that may have arrived is repeated in any case, to learn its outcome."""
_PASSING_S = 15
"""How long a call outlasts a takeover, or a limit on its account's calls."""
_SWAP_S = 5
"""For this long, a standby that is taking over is waited for without another try at the silent leader."""
_LONGEST_PAUSE_S = 0.25
_CHECK = "It may have acted on the request: check before you ask again."
_RANKS = {"outcome_unknown": 0, "unreachable": 2, heads.TAKING_OVER: 3, heads.STANDBY: 3}
"""A leader's own refusal, at 1, says more than a head that is down, and that more than a standby."""


class _Round(msgspec.Struct):
    """`errors` is by URL."""

    errors: dict[str, TycoonError] = {}
    has_leader: bool = False
    is_stale: bool = False
    is_cut_short: bool = False


class Retries:
    """Of one call. `prompt_s` is how long a silent head is waited for while another may lead."""

    _may_be_applied = False
    _failing_since: float | None = None
    _pause_s = 0.0
    _successor: str | None = None

    def __init__(self, *, is_keyed: bool, patience_s: float, prompt_s: float) -> None:
        self._is_keyed = is_keyed
        self._patience_s = patience_s
        self.prompt_s = prompt_s
        self._round = _Round()

    def next_url(self, urls: list[str]) -> str | None:
        """None once the round is over."""
        for url in urls:
            if url not in self._round.errors and not self._round.is_cut_short:
                return url
        return None

    def note_silence(self, url: str, error: Unavailable, *, was_sent: bool) -> None:
        self._may_be_applied |= was_sent and self._is_keyed
        # A connection that the service closed while it was idle deserves one more try at once.
        self._round.is_stale |= was_sent and self._failing_since is None
        self._round.errors[url] = self._hedged(error)

    def note_refusal(self, url: str, error: TycoonError) -> None:
        """Raises it unless it may pass."""
        if error.status not in (TooMany.status, Unavailable.status):
            # A caller who is not let in is not told what became of its key.
            raise self._hedged(error) if error.status == Unauthenticated.status else error
        self._may_be_applied |= error.code == "outcome_unknown" and self._is_keyed
        self._round.has_leader |= error.code not in (heads.STANDBY, heads.TAKING_OVER)
        self._round.errors[url] = error
        if error.code == heads.TAKING_OVER:
            self._successor = url

    def stays_with(self, url: str) -> bool:
        """A successor closes its connections as it begins to lead, which is no reason to look elsewhere."""
        self._round.is_cut_short = url == self._successor and self._failing_s() < _SWAP_S
        return self._round.is_cut_short

    def end_round(self) -> float:
        """The pause before the next. Raises the most telling error once patience has run out."""
        ended, self._round = self._round, _Round()
        errors = ended.errors.values()
        codes = {error.code for error in errors}
        is_changing = heads.TAKING_OVER in codes or (heads.STANDBY in codes and not ended.has_leader)
        if is_changing or any(error.status == TooMany.status for error in errors):
            self._patience_s = max(self._patience_s, _PASSING_S)
        if heads.STANDBY in codes:
            self.prompt_s *= 2
        self._failing_since = self._failing_since or time.monotonic()
        allowed_s = max(self._patience_s, _RECOVERY_S if self._may_be_applied else 0)
        if not ended.is_stale and self._failing_s() >= allowed_s:
            raise self._hedged(min(errors, key=lambda error: _RANKS.get(error.code, 1)))
        pause_s, self._pause_s = self._pause_s, min(self._pause_s * 2 + 0.01, _LONGEST_PAUSE_S)
        return pause_s

    def _failing_s(self) -> float:
        return 0 if self._failing_since is None else time.monotonic() - self._failing_since

    def _hedged(self, error: TycoonError) -> TycoonError:
        if self._may_be_applied and error.code != "outcome_unknown":
            detail = error.detail.removesuffix(" Nothing was changed.")
            return Unavailable(detail, _CHECK, code="outcome_unknown")
        return error
