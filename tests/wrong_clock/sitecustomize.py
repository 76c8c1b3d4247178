"""With this folder on PYTHONPATH, the wall clock is off by the seconds in the file CLOCK_OFFSET."""

import os
import time
from pathlib import Path

_true_time, _offset = time.time, Path(os.environ["CLOCK_OFFSET"])
time.time = lambda: _true_time() + float(_offset.read_text())
