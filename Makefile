# Every target does its own set-up, in .venv. Redis is fetched on first use if it is not on PATH.
PYTHON ?= python3
BIN := .venv/bin
PEERS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tycoon-peers/venv
ON_FIRST_CORE = taskset --cpu-list $(shell $(PYTHON) -c 'import os; print(min(os.sched_getaffinity(0)))')
# Tests and benchmarks start thousands of processes, each of which would compile the source afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-live test-measures test-beside test-unit lint bench scale width loadtest faults chaos test-cgroup-v2 clean

demo: .venv/installed
	$(BIN)/tycoon demo

test: test-live
	$(MAKE) --jobs 3 --output-sync test-measures test-beside test-unit

# Redis is fetched once here, or each worker would fetch its own.
test-live: .venv/installed-dev
	$(BIN)/python -c 'from tycoon_cli.cluster import redis_server; redis_server.obtain()'
	$(BIN)/pytest --ignore tests/unit -m "not measures" -n 4 --dist loadfile --no-loadscope-reorder

# Tests that measure shares of a core need it to themselves. A host sells its last cores, so what runs beside
# them keeps to the first: tests that measure but keep no core busy, and in the time left idle the unit tests.
test-measures: .venv/installed-dev
	$(BIN)/pytest --ignore tests/unit -m "measures and not measures(cores=0)"

test-beside: .venv/installed-dev
	$(ON_FIRST_CORE) $(BIN)/pytest --ignore tests/unit -m "measures(cores=0)"

test-unit: .venv/installed-dev
	$(ON_FIRST_CORE) chrt --idle 0 $(BIN)/pytest tests/unit

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A plain install, since an editable one slows the commands. docs/performance.md says what else it needs.
bench: build/bench-venv/bin/pip $(PEERS)/bin/pip
	$(PEERS)/bin/pip install --quiet --requirement loadtests/bench/peers.txt
	build/bench-venv/bin/pip install --quiet .
	build/bench-venv/bin/python -m loadtests.bench $(ARGS)

# A master and two workers for each crowd. Options in ARGS override these.
loadtest: .venv/installed-dev
	for crowd in Steady DeadlineRush RebidStorm; do \
		$(BIN)/locust -f loadtests/locustfile.py --headless --only-summary --processes 2 \
			--master-bind-host 127.0.0.1 -u 1000 -r 100 -t 35s -s 30 $(ARGS) $$crowd || exit; \
	done

scale: .venv/installed
	$(BIN)/python loadtests/scale.py $(ARGS)

width: .venv/installed-dev
	$(BIN)/python loadtests/width $(ARGS)

faults: .venv/installed-dev
	$(BIN)/python loadtests/faults.py --seeds 10000

chaos: .venv/installed-dev
	$(BIN)/python loadtests/chaos.py --faults 200

test-cgroup-v2: .venv/installed-dev
	$(BIN)/python tests/qemu/run.py

clean:
	rm -rf .venv build .mypy_cache .pytest_cache .ruff_cache .import_linter_cache

%/bin/pip:
	$(PYTHON) -m venv $*

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# uv is several times faster than pip over these hundred packages, but does not read pip's settings.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]' \
		|| $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
