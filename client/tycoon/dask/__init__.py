"""A Dask cluster whose workers are Tycoon jobs. It needs the extra `dask`."""

from tycoon.dask.cluster import TycoonCluster

__all__ = ["TycoonCluster"]
