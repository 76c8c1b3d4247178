"""Exit codes. Where a shell or timeout(1) has one for the same event, it is the same."""

FAILED = 1
USAGE = 2
STILL_RUNNING = 75
TIMEOUT = 124
TYCOON_FAILED = 125
LAUNCH_FAILED = 127
CANCELLED = 130
OUT_OF_MEMORY = 137
PIPE_CLOSED = 141
