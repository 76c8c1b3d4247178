"""The verdict. A row maps each size of cluster to the tries that were made on it."""

import csv
import re
import statistics

PATIENCE_S = 0.2
NEED_HISTORY = re.compile("audit|backup|restore|up, with nothing running")
"""The audit must read every entry. The others copy all that Redis holds, or wait for it to load that."""
_NOISE_S, _NOISE_OF_ONE_TRY_S = 0.005, 0.5


def median_ms(timings):
    return statistics.median(each.seconds for each in timings) * 1000


def silent_ms(row):
    return max(statistics.median(each.silent_s or 0 for each in timings) for timings in row.values()) * 1000


def grows(row):
    """By the best tries, which noise has touched least."""
    if not row.keys() >= {"small", "history"}:
        return False
    small, history = (min(each.seconds for each in row[size]) for size in ("small", "history"))
    return history > 2 * small + (_NOISE_S if len(row["history"]) > 1 else _NOISE_OF_ONE_TRY_S)


def _print(title, rows, sizes):
    print(f"\n{title:<56}", *(f"{size:>9}" for size in sizes), f"{'silent':>7}")
    for label, row in rows.items():
        cells = (f"{median_ms(row[size]):9,.1f}" if size in row else " " * 9 for size in sizes)
        print(f"  {label[:54]:<54}", *cells, f"{silent_ms(row):7,.0f}" if silent_ms(row) else "")


def summarise(rows, sizes):
    """Returns whether all is well."""
    worst_ms = {label: max(map(median_ms, row.values())) for label, row in rows.items()}

    def those(holds):
        return {label: rows[label] for label in sorted(rows, key=worst_ms.get, reverse=True) if holds(label)}

    slow = those(lambda label: worst_ms[label] > PATIENCE_S * 1000)
    _print(f"{len(slow)} of {len(rows)} rows take over 200 ms (medians, ms)", slow, sizes)
    if needing := those(lambda label: grows(rows[label]) and NEED_HISTORY.search(label)):
        print("\nThese grow with history, and need it:", "; ".join(needing))
    faults = {
        "Grow with history without need": those(lambda label: grows(rows[label]) and label not in needing),
        "Show nothing for over 200 ms": those(lambda label: silent_ms(rows[label]) > PATIENCE_S * 1000),
    }
    for title, faulty in faults.items():
        if faulty:
            _print(title, faulty, sizes)
        else:
            print(f"\n{title}: none")
    return not any(faults.values())


def write(path, rows, sizes):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["what", *(f"{size}_ms" for size in sizes), "silent_ms"])
        for label, row in rows.items():
            cells = (round(median_ms(row[size]), 2) if size in row else "" for size in sizes)
            writer.writerow([label, *cells, round(silent_ms(row)) or ""])
