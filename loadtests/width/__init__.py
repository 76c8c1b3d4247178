"""Times every command, route, library call and dashboard view. See `__main__`."""
