"""A command NAME is two functions: `NAME_options(parser)`, and `NAME(args)`, which may return an exit code."""
