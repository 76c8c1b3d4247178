"""The command's entry point. Most commands spend nearly all their time on starting and ending Python."""

import atexit
import contextlib
import gc
import os
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""More than a quick command's imports make, none of which are garbage."""


def _import_msgspec() -> None:
    """It takes typing_extensions if it finds it, and so `inspect` and `ast`, but does as well without."""
    if sys.modules.setdefault("typing_extensions", None) is None:  # type: ignore[arg-type]
        with contextlib.suppress(ImportError):
            import msgspec  # noqa: F401
        del sys.modules["typing_extensions"]


def _leave(codes: list[int]) -> None:
    """Once threads are joined and all other exit handlers have run, there is no use in freeing objects."""
    with contextlib.suppress(IndexError, AttributeError, ValueError, OSError):  # Then Python ends as usual.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(codes[0])


def launch() -> int:
    codes: list[int] = []
    atexit.register(_leave, codes)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _import_msgspec()
    from tycoon_cli.main import main

    codes.append(main())
    return codes[0]


if __name__ == "__main__":
    sys.exit(launch())
