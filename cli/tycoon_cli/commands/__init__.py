"""A command NAME is `NAME_options(parser)` and `NAME(args)`, which may return an exit code."""
