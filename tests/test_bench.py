"""The side-by-side benchmark runs, and judges its samples rightly. Nothing here judges speed."""

import json
import subprocess
import sys
from pathlib import Path


def bench(*words):
    argv = [sys.executable, "-m", "loadtests.bench", *words]
    return subprocess.check_output(argv, cwd=Path(__file__).parent.parent, text=True)


def trial(library_ms, floor_ms):
    samples = {"library": library_ms, "floor": floor_ms}
    return {"version": "1", "series": {name: {"unit": "ms", "samples": ms} for name, ms in samples.items()}}


def test_peer_that_is_not_installed_is_not_measured(tmp_path):
    results = tmp_path / "results.json"
    said = bench("start", "--only", "tycoon", "ray", "--size=0.01", "--peers", tmp_path, "--results", results)
    assert "Ray: not measured, as it is not installed" in said
    assert said.count("not measured") == 2
    series = json.loads(results.read_text())["rows"]["start"]["tycoon"]["series"]
    assert list(series) == ["library", "floor", "async library", "REST", "command"]
    assert all(min(each["samples"]) > 0 for each in series.values())


def test_report_sets_each_contender_against_its_own_floor(tmp_path):
    start = {"tycoon": trial([2, 3, 90], [2]), "ray": trial([5], [1]), "dask": trial([6], [3.5])}
    rows = {
        "start": start | {"hyperqueue": trial([9], [1])},
        "urgent": {"tycoon": trial([10], [2]), "slurm": trial([30], [2]), "dask": trial([], [2])},
    }
    setting = {"date": "2027-01-01", "cores": 2, "kernel": "6", "python": "3.11"}
    (results := tmp_path / "results.json").write_text(
        json.dumps({"format": "tycoon.bench.v1", "setting": setting, "rows": rows})
    )
    text = bench("--results", results, "--report", tmp_path / "plots")
    assert "| at most 0.5x | 0.400x | met |" in text
    assert "| at least 4x | 3.00x | missed |" in text
    assert "| Dask | library | waits |" in text
    drawing = (tmp_path / "plots/urgent.svg").read_text()
    assert "Slurm, library: 30.0 ms" in drawing
    assert "<script" not in drawing
    assert drawing.count("http") == 1  # SVG's own namespace.
