# Every target does its own set-up, in .venv. Redis is fetched on first use if it is not on PATH.
PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start thousands of processes, each of which would compile the source afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-measures test-unit lint bench loadtest faults chaos test-cgroup-v2 clean

demo: .venv/installed
	$(BIN)/tycoon demo

test: .venv/installed-dev
	$(BIN)/pytest -m "not measures" --ignore tests/unit -n 3 --dist loadfile --no-loadscope-reorder
	$(MAKE) --jobs 2 --output-sync test-measures test-unit

# Tests that measure need the cores to themselves, so the unit tests take only the time that those leave idle.
test-measures: .venv/installed-dev
	$(BIN)/pytest -m measures

test-unit: .venv/installed-dev
	chrt --idle 0 $(BIN)/pytest tests/unit

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python loadtests/latency.py
	$(BIN)/python loadtests/shares.py
	$(BIN)/python loadtests/shares.py --driver duty-cycle

loadtest: .venv/installed-dev
	$(BIN)/locust -f loadtests/locustfile.py --headless --only-summary -u 50 -r 25 -t 20s

faults: .venv/installed-dev
	$(BIN)/python loadtests/faults.py --seeds 10000

chaos: .venv/installed-dev
	$(BIN)/python loadtests/chaos.py --faults 200

test-cgroup-v2: .venv/installed-dev
	$(BIN)/python tests/qemu/run.py

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
