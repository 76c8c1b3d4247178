"""Whether the shell has given this command the terminal, or has put it in the background."""

import os


def is_in_foreground(descriptor: int = 0) -> bool:
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # It is not this process's controlling terminal, so using it stops nobody.
        return True
