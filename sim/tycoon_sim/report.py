"""A comparison as one HTML file that asks for nothing else. It replaces only an earlier report."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path

import pygal  # type: ignore[import-untyped]
from pygal.style import Style  # type: ignore[import-untyped]

from tycoon_core.errors import InvalidInput
from tycoon_core.market import URGENCIES
from tycoon_core.text import printable
from tycoon_sim import tables
from tycoon_sim.comparison import POLICIES, Comparison

_OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="tycoon simulate">\n'
_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1c2128; --paper: #fff; --rule: #d0d7de; --tint: #e8f1fb }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6edf3; --paper: #0d1117; --rule: #3d444d; --tint: #14283f }
}
body { font: 16px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin-top: 2.5rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { text-align: right; padding: .3rem .6rem; border-bottom: 1px solid var(--rule) }
th { font-size: .8rem }
th:first-child, td:first-child { text-align: left }
tr.market { background: var(--tint) }
dt { font-weight: 600 }
svg { min-width: 36rem; margin-top: 1rem }
</style>
"""
_COLOURS = ("#2b7de9", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#8b949e")
_DELAY = (
    "A job's delay is the time from its submission to its end, less the time that it takes at full speed."
)
_PLOTS: tuple[Mapping[str, str], ...] = (
    {"by urgency": "weighted_delay_s"},
    {urgency: f"{urgency}_mean_s" for urgency in URGENCIES},
    {urgency: f"{urgency}_p95_s" for urgency in URGENCIES},
    {
        "cores used": "utilisation",
        "GPUs held": "gpu_allocation",
        "while jobs wait": "gpu_allocation_contended",
    },
)
"""The groups of bars under each of the tables."""


def check(path: Path) -> None:
    """Refuse a path that `write` could not or should not write."""
    hint = "Choose another with --report PATH, or use --no-report."
    try:
        if path.exists():
            if not (path.is_file() and _is_report(path)):
                raise InvalidInput(f"{path} exists, and is not a report of tycoon simulate.", hint)
            path.open("ab").close()
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise InvalidInput(f"The report cannot be written to {path}: {error.strerror}.", hint) from None


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


def write(comparison: Comparison, path: Path) -> None:
    page = render(comparison)
    check(path)
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tycoon-") as folder:
        draft = Path(folder, "report")
        draft.write_text(page, encoding="utf-8")
        draft.replace(target)


def render(comparison: Comparison) -> str:
    parts = [
        _tag("title", f"Tycoon simulation of {comparison.trace}"),
        _tag("h1", "Tycoon simulation"),
        _tag("p", tables.summary(comparison)),
        f"<ul>{_tags('li', [_DELAY, *tables.remarks(comparison)])}</ul>",
    ]
    for table, groups in zip(tables.tables(comparison), _PLOTS, strict=True):
        rows = "".join(f'<tr class="{row[0]}">{_tags("td", row)}</tr>\n' for row in table.rows)
        parts += (
            _tag("h2", table.title),
            f'<div class="scroll"><table><tr>{_tags("th", table.headers)}</tr>\n{rows}</table></div>',
            f'<div class="scroll">{_plot(comparison, groups)}</div>',
        )
    meanings = (_tag("dt", name) + _tag("dd", POLICIES[name].about) for name in comparison.policies)
    parts += _tag("h2", "The policies"), f"<dl>{''.join(meanings)}</dl>"
    return _OPENING + _HEAD + "\n".join(parts) + "\n</html>\n"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def _tags(name: str, texts: Iterable[str]) -> str:
    return "".join(_tag(name, text) for text in texts)


def _plot(comparison: Comparison, groups: Mapping[str, str]) -> str:
    """A bar for each policy in each group. No text from the trace goes into it."""
    policies = comparison.policies
    shown = {label: name for label, name in groups.items() if any(name in each for each in policies.values())}
    in_seconds = all(name.endswith("_s") for name in groups.values())
    chart = pygal.Bar(
        style=_style([_COLOURS[[*POLICIES].index(name)] for name in policies]),
        width=900,
        height=320,
        js=[],
        disable_xml_declaration=True,
        legend_at_bottom=True,
        legend_at_bottom_columns=len(POLICIES),
        truncate_legend=-1,
        x_labels=[*shown],
        y_title="seconds" if in_seconds else "part of the cluster",
        value_formatter=(lambda value: f"{value:,.10g}") if in_seconds else "{:.0%}".format,
        range=None if in_seconds else (0, 1),
        max_scale=6,
    )
    for policy, figures in policies.items():
        chart.add(
            policy, [round(figures[name].mean, 3) if name in figures else None for name in shown.values()]
        )
    # The script holds only settings for tooltips, which need code from another site.
    return re.sub("<script.*?</script>", "", chart.render(is_unicode=True), flags=re.DOTALL)


def _style(colours: list[str]) -> object:
    return Style(
        background="transparent",
        plot_background="transparent",
        foreground="currentColor",
        foreground_strong="currentColor",
        foreground_subtle="var(--rule)",
        guide_stroke_color="var(--rule)",
        major_guide_stroke_color="var(--rule)",
        font_family="system-ui, sans-serif",
        label_font_size=13,
        major_label_font_size=13,
        legend_font_size=13,
        title_font_size=13,
        opacity=1,
        colors=colours,
    )
