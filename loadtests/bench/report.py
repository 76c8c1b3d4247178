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
    return "\n".join(
        "{:<80}{:<15}{:>12}  {}".format(what.replace("`", ""), *rest) for what, *rest in verdicts(rows)
    )


def table(header, alignment, lines):
    rule = ["--:" if side == "r" else "---" for side in alignment]
    return "\n".join("| " + " | ".join(line) + " |" for line in (header, rule, *lines))


def markdown(results, plot_folder):
    rows = results["rows"]
    versions = {
        TITLES[name]: trial["version"]
        for row in rows.values()
        for name, trial in row.items()
        if "version" in trial
    }
    parts = [
        "Measured on {date} with {cores} cores, Linux {kernel} and Python {python}: ".format(
            **results["setting"]
        )
        + "; ".join(f"{title} {version}" for title, version in versions.items())
        + ".",
        table(["Measure", "Target", "Result", ""], "lrrl", verdicts(rows)),
    ]
    for row, trials in rows.items():
        lines = []
        for name, trial in trials.items():
            if "missing" in trial:
                lines.append([TITLES[name], f"Not measured, as {trial['missing']}", "", "", ""])
            for at, (label, series) in enumerate(trial.get("series", {}).items()):
                what = f"floor: {ROWS[row].floor}" if label == "floor" else label
                lines.append([TITLES[name] * (at == 0), what, *cells(series)])
        parts += [f"### {ROWS[row].title}"]
        parts += [f"![{ROWS[row].title}]({plot_folder}/{row}.svg)".replace("`", "")] * bool(bars(trials))
        parts += [table(["System", "What", "Median", "p99", "Samples"], "llrrr", lines)]
    return "\n\n".join(parts)


def bars(trials):
    """Each contender's first series that has samples, and the first floor. None unless there are two."""
    found, floor = [], []
    for name, trial in trials.items():
        measured = {label: series for label, series in trial.get("series", {}).items() if series["samples"]}
        if "floor" in measured:
            floor = floor or [("Floor", measured.pop("floor"), FLOOR)]
        for label, series in list(measured.items())[:1]:
            found.append((f"{TITLES[name]}: {label}", series, OURS if name == "tycoon" else PEER))
    return found + floor if len(found + floor) > 1 else []


def plot(row, trials):
    if not (shown := bars(trials)[::-1]):
        return None
    unit = shown[0][1]["unit"]
    chart = pygal.HorizontalBar(
        style=Style(background="white", plot_background="white", font_family="sans-serif", opacity="1"),
        title=f"{ROWS[row].title} ({'more' if unit == '/s' else 'less'} is better)".replace("`", ""),
        x_labels=[f"{label}, {cells(series)[0]}" for label, series, _ in shown],
        width=760,
        height=90 + 30 * len(shown),
        show_legend=False,
        truncate_label=-1,
        value_formatter="{:,g}".format,
        max_scale=6,
        js=[],
    )
    chart.add("", [{"value": statistics.median(each["samples"]), "color": color} for _, each, color in shown])
    # The script holds only settings for tooltips, which need code from another site.
    return re.sub("<script.*?</script>|<!--.*?-->", "", chart.render(is_unicode=True), flags=re.DOTALL)
