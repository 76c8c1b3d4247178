"""The `tycoon` command: the only place that wires the services together."""
