"""How much an account bids when its owner names only an urgency, and how much of its money hosts hold."""

from tycoon_core.messages.settlement import Standing
from tycoon_core.money import HOUR_S, MICROS

_DAY_H = 24
_UNITS_PER_INCOME = 10
"""With a day's income saved, this many units at normal urgency can bid exactly the income."""
_HALVINGS = 12
"""How often the pace halves between a day's income saved and nothing."""
_DOUBLINGS = 2
"""Each further day's income doubles it, this often."""
_SMALLEST_VOUCHER_MICROS = 25 * MICROS
_LEAST_COVER_S = 60


def pace_micros(standing: Standing, units: float) -> int:
    """The hourly bid, at normal urgency, of a job that counts for so many units.

    It falls exponentially with the balance, so whoever spends faster than they earn soon bids less, whatever
    urgency they claim. It rises until one unit outbids the income, so whoever is kept short spends all that.
    """
    day_micros = standing.income_micros * _DAY_H
    allowance = max(standing.income_micros, standing.balance_micros / _DAY_H)
    days = standing.balance_micros / day_micros if day_micros else 1.0
    doublings = min(days - 1, _DOUBLINGS) if days > 1 else _HALVINGS * (days - 1)
    lent = 1 + standing.extra_micros / (standing.income_micros or 1)
    return round(units * allowance * lent / _UNITS_PER_INCOME * 2**doublings)


def affordable_micros(standing: Standing, rate_micros: int) -> int:
    """The part of a bid that the account could keep up for a second."""
    return min(rate_micros, standing.balance_micros * HOUR_S)


def voucher_micros(standing: Standing, host_rate_micros: int, total_rate_micros: int) -> int:
    """An hour of the account's bids at one host, so that they outlast a bank that is down.

    Hosts split a quarter of the balance by their bids, and get more only to cover a minute.
    """
    if not host_rate_micros:
        return 0
    minute_micros = total_rate_micros * _LEAST_COVER_S // HOUR_S
    for_all_hosts = max(standing.balance_micros // 4, minute_micros, 1)
    return max(
        1,
        min(
            max(host_rate_micros, _SMALLEST_VOUCHER_MICROS),
            for_all_hosts * host_rate_micros // total_rate_micros,
        ),
    )
