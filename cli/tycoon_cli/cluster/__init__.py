"""A cluster on this machine: its settings, its Redis and its processes."""
