"""What each job of a `TycoonCluster` runs."""

from tycoon.dask.nodes import run_worker

if __name__ == "__main__":
    run_worker()
