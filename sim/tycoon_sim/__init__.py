"""Replays job traces through the market and through other schedulers, and compares them."""
