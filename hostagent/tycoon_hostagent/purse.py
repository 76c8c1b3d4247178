"""One account's vouchers at this host. The host can charge no more than they hold.

The host picks the id of each voucher that it asks for and takes no other, so none can be replayed.
"""

import msgspec

from tycoon_core import signing
from tycoon_core.errors import Forbidden
from tycoon_core.messages.settlement import Claim, Voucher
from tycoon_core.money import HOUR_S

_LOW_WATER_S = 30
_RENEW_BEFORE_S = HOUR_S
_MAX_OPEN = 3
_MAX_JOBS = 1000
"""A claim lists every job charged to its voucher, so a voucher is replaced before that grows long."""


class Tab(msgspec.Struct):
    """A voucher and what has been charged to it. A closed tab only awaits its final claim."""

    voucher: Voucher
    charged_micros: dict[int, int] = {}
    total_micros: int = 0
    claimed_micros: int = 0
    closed: bool = False

    @property
    def left_micros(self) -> int:
        return 0 if self.closed else self.voucher.amount_micros - self.total_micros

    def claim(self) -> Claim:
        return Claim(self.voucher.id, dict(self.charged_micros), self.closed)


class Purse(msgspec.Struct):
    account: str
    tabs: list[Tab] = []
    awaited: str | None = None
    """The id of the voucher that has been asked for."""
    arrears_micros: dict[int, int] = {}
    """Rent that no voucher has covered yet, by job. The next voucher pays it before anything else."""
    broke: bool = False
    """The bank's last answer gave nothing, or left rent unpaid."""

    @property
    def left_micros(self) -> int:
        return sum(tab.left_micros for tab in self.tabs)

    def accept(self, signed: signing.Signed, bank_key: bytes, host: str, now: float) -> None:
        voucher = signing.verify(signed, Voucher, bank_key)
        if (voucher.host, voucher.account) != (host, self.account):
            raise Forbidden(f"The voucher is for {voucher.account} at {voucher.host}.", code="wrong_host")
        if voucher.id != self.awaited:
            raise Forbidden("The voucher is not the one that was asked for.", code="replayed")
        self.awaited = None
        # An expired voucher is never charged, but its final claim gives the account its funds back.
        self.tabs.append(Tab(voucher, closed=voucher.expires_at <= now))
        if self.tabs[-1].closed:
            raise Forbidden("The voucher has expired.", code="voucher_expired")
        open_tabs = [tab for tab in self.tabs if not tab.closed]
        for tab in open_tabs[:-1]:
            tab.closed = _wearing_out(tab, now)
        if len(open_tabs) > _MAX_OPEN:
            min(open_tabs, key=lambda tab: tab.left_micros).closed = True
        arrears, self.arrears_micros = self.arrears_micros, {}
        for job, micros in arrears.items():
            self.owe(job, micros)

    def owe(self, job: int, micros: int) -> None:
        """Charge, and keep as arrears what cannot be charged now."""
        if unpaid := micros - self.charge(job, micros):
            self.arrears_micros[job] = self.arrears_micros.get(job, 0) + unpaid

    def charge(self, job: int, micros: int) -> int:
        """Take what there is, oldest voucher first, and return how much that was."""
        due = micros
        for tab in self.tabs:
            if taken := min(due, tab.left_micros):
                tab.charged_micros[job] = tab.charged_micros.get(job, 0) + taken
                tab.total_micros += taken
                tab.closed = not tab.left_micros
                due -= taken
        return micros - due

    def expire(self, now: float) -> None:
        for tab in self.tabs:
            tab.closed |= tab.voucher.expires_at <= now

    def close(self) -> None:
        for tab in self.tabs:
            tab.closed = True

    def runs_low(self, rate_micros: int, now: float) -> bool:
        lasting = [tab for tab in self.tabs if not tab.closed and not _wearing_out(tab, now)]
        low_water = max(
            [rate_micros * _LOW_WATER_S / HOUR_S, *(tab.voucher.amount_micros / 2 for tab in lasting)]
        )
        return rate_micros > 0 and sum(tab.left_micros for tab in lasting) < low_water


def _wearing_out(tab: Tab, now: float) -> bool:
    return tab.voucher.expires_at - now < _RENEW_BEFORE_S or len(tab.charged_micros) >= _MAX_JOBS
