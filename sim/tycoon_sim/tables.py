"""A comparison in words and tables, the same for the terminal and the report."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tycoon_core.market import URGENCIES
from tycoon_sim.comparison import Comparison, Figure


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]


def seconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _mean(figure: Figure) -> str:
    return seconds(figure.mean)


def _spread(figure: Figure) -> str:
    return "-" if figure.spread is None else seconds(figure.spread)


def _ratio(figure: Figure) -> str:
    ratio = figure.times_market
    return "-" if ratio is None else f"{ratio:,.2f}x" if ratio < 100 else f"{ratio:,.0f}x"


def _percent(figure: Figure) -> str:
    return f"{figure.mean:.1%}"


_TABLES: Mapping[str, Sequence[tuple[str, str, Callable[[Figure], str]]]] = {
    "Mean delay in seconds, weighted by urgency, and by urgency and size (lower is better)": [
        ("BY URGENCY", "weighted_delay_s", _mean),
        ("SPREAD", "weighted_delay_s", _spread),
        ("VS MARKET", "weighted_delay_s", _ratio),
        ("AND SIZE", "size_weighted_delay_s", _mean),
        ("SPREAD", "size_weighted_delay_s", _spread),
        ("VS MARKET", "size_weighted_delay_s", _ratio),
    ],
    "Mean delay in seconds at each urgency": [
        column
        for urgency in URGENCIES
        for column in (
            (urgency.upper(), f"{urgency}_mean_s", _mean),
            ("VS MARKET", f"{urgency}_mean_s", _ratio),
        )
    ],
    "95th percentile of delay in seconds": [(name.upper(), f"{name}_p95_s", _mean) for name in URGENCIES],
    "Mean wait of high and critical jobs before they start, and use of the cluster": [
        ("WAIT s", "urgent_wait_s", _mean),
        ("CORES USED", "utilisation", _percent),
        ("GPUS HELD", "gpu_allocation", _percent),
        ("WHILE JOBS WAIT", "gpu_allocation_contended", _percent),
        ("REPLAY s", "replay_s", _mean),
    ],
}


def tables(comparison: Comparison) -> list[Table]:
    """A column that has nothing to say is left out."""
    made = []
    for title, columns in _TABLES.items():
        cells = [["POLICY", *comparison.policies]]
        for header, name, show in columns:
            column = [
                show(figures[name]) if name in figures else "-" for figures in comparison.policies.values()
            ]
            if set(column) != {"-"}:
                cells.append([header, *column])
        headers, *rows = map(list, zip(*cells, strict=True))
        made.append(Table(title, headers, rows))
    return made


def _count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def summary(comparison: Comparison) -> str:
    c = comparison
    size = _count(c.cores, "core") + (f" and {_count(c.gpus, 'GPU')}" if c.gpus else "")
    load = "all submitted at once" if c.load is None else f"offered load {c.load:.0%}"
    seeds = f"mean of seeds {c.seeds[0]} to {c.seeds[-1]}" if c.seeds[1:] else f"seed {c.seeds[0]}"
    return (
        f"{c.trace}: {_count(c.jobs, 'job')} of {_count(c.users, 'user')} on {_count(c.hosts, 'host')} "
        f"with {size}, {load}, {seeds}."
    )


def remarks(comparison: Comparison) -> list[str]:
    return [*comparison.notes, *(f"Left out {skipped}." for skipped in comparison.skipped)]
