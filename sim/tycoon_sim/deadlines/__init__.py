"""Deadline and best-effort jobs on unequal hosts: the planner beside schedulers that do not plan."""
