"""Fault tests: a seeded simulation of the money and job protocols, and an auditor for any run."""
