"""Results as text for the terminal, and as Markdown and plots for the docs."""

import re
import statistics

import pygal
from pygal.style import Style

from .contenders import TITLES
from .rows import ROWS
from .targets import TARGETS, p99

ENOUGH_FOR_P99 = 100
OURS, PEER, FLOOR = "#0072b2", "#e69f00", "#999999"


def plain(text):
    return text.replace("`", "")


def number(value):
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".rstrip(".")


def amount(value, unit):
    return number(value) + " " * unit[0].isalpha() + unit


def cells(series):
    """The median, the 99th percentile and the number of samples."""
    samples, unit = series["samples"], series["unit"]
    return (
        amount(statistics.median(samples), unit) if samples else "waits",
        amount(p99(samples), unit) if len(samples) >= ENOUGH_FOR_P99 else "",
        str(len(samples) or ""),
    )


def trial_lines(name, trial):
    if "missing" in trial:
        return f"  {TITLES[name]}: not measured, as {trial['missing']}"
    lines = [f"  {TITLES[name]} {trial['version']} ({trial['took_s']:.0f} s)"]
    for label, series in trial["series"].items():
        median, tail, count = cells(series)
        lines.append(f"    {label:<38}{median:>18}  {count and 'of':<3}{count:<5}{tail and 'p99'} {tail}")
    return "\n".join(map(str.rstrip, lines))


def verdicts(rows):
    for target in (target for target in TARGETS if target.row in rows):
        goal, figure = f"{target.relation} {target.bound}{target.unit}", target.figure(rows)
        if figure is None:
            yield target.what, goal, "not measured", ""
        else:
            yield (
                target.what,
                goal,
                number(figure) + target.unit,
                "met" if target.is_met(figure) else "missed",
            )


def verdict_lines(rows):
    return "\n".join("{:<80}{:<15}{:>12}  {}".format(plain(what), *rest) for what, *rest in verdicts(rows))


def table(header, alignment, lines):
    rule = ["--:" if side == "r" else "---" for side in alignment]
    return "\n".join("| " + " | ".join(line) + " |" for line in (header, rule, *lines))


def markdown(results, plot_folder):
    rows = results["rows"]
    versions = {}
    for trials in rows.values():
        for name, trial in trials.items():
            if "version" in trial:  # Tycoon's names its driver where it has started a cluster.
                versions[name] = max(versions.get(name, ""), trial["version"])
    systems = "; ".join(f"{TITLES[name]} {version}" for name, version in versions.items())
    machine = "{cores} cores, Linux {kernel} and Python {python}".format(**results["setting"])
    parts = [
        f"Measured on {results['setting']['date']} with {machine}: {systems}.",
        table(["Measure", "Target", "Result", "Verdict"], "lrrl", verdicts(rows)),
    ]
    for row, trials in rows.items():
        parts.append(f"### {ROWS[row].title}")
        if bars(row, trials):
            parts.append(f"![{plain(ROWS[row].title)}]({plot_folder}/{row}.svg)")
        parts.append(table(["System", "What", "Median", "p99", "Samples"], "llrrr", row_lines(row, trials)))
    return "\n\n".join(parts)


def row_lines(row, trials):
    for name, trial in trials.items():
        if "missing" in trial:
            yield TITLES[name], f"not measured, as {trial['missing']}", "", "", ""
        for at, (label, series) in enumerate(trial.get("series", {}).items()):
            what = f"floor: {ROWS[row].floor}" if label == "floor" else label
            yield TITLES[name] * (at == 0), what, *cells(series)


def bars(row, trials):
    """Each contender's first series, or all of them if it is alone, and the first floor. None or several."""
    found, floors = [], []
    for name, trial in trials.items():
        named = dict(trial.get("series", {}))
        if "floor" in named:
            floors.append((plain(ROWS[row].floor), named.pop("floor"), FLOOR))
        for label in list(named)[: None if len(ROWS[row].contenders) == 1 and floors else 1]:
            found.append((f"{TITLES[name]}, {label}", named[label], OURS if name == "tycoon" else PEER))
    shown = found + floors[:1]
    return shown if len(shown) > 1 else []


def plot(row, trials):
    if not (shown := bars(row, trials)[::-1]):
        return None
    better = "more" if shown[0][1]["unit"] == "/s" else "less"
    chart = pygal.HorizontalBar(
        style=Style(background="white", plot_background="white", font_family="sans-serif", opacity="1"),
        title=f"{plain(ROWS[row].title)} ({better} is better)",
        x_labels=[f"{label}: {cells(series)[0]}" for label, series, _ in shown],
        width=760,
        height=90 + 30 * len(shown),
        show_legend=False,
        truncate_label=-1,
        value_formatter="{:,.10g}".format,
        max_scale=6,
        js=[],
    )
    lengths = (statistics.median(series["samples"] or [0]) for _, series, _ in shown)
    chart.add("", [{"value": length, "color": bar[2]} for length, bar in zip(lengths, shown, strict=True)])
    # The script holds only settings for tooltips, which need code from another site.
    return re.sub("<script.*?</script>|<!--.*?-->", "", chart.render(is_unicode=True), flags=re.DOTALL)
