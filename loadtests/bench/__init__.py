"""Tycoon beside its peers. See `python -m loadtests.bench --help`."""
