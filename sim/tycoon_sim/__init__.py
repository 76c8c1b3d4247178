"""Replays job traces through the market and through other schedulers, and compares them."""

from tycoon_sim.comparison import POLICIES, Comparison, Figure, simulate
from tycoon_sim.traces import Pool

__all__ = ["POLICIES", "Comparison", "Figure", "Pool", "simulate"]
