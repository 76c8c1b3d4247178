"""The command's entry point."""

import gc
import sys


def launch() -> int:
    # Imports make no garbage, and a process about to exit need not look for any.
    gc.disable()
    from tycoon_cli.main import main

    gc.freeze()
    gc.enable()
    code = main()
    gc.freeze()
    return code


if __name__ == "__main__":
    sys.exit(launch())
