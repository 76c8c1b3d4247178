"""Targets for fuzzers, and the damage that Hypothesis does to their samples."""
