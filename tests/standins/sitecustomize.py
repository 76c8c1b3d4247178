"""With this folder on PYTHONPATH, NVML is loaded from the start, so an agent looks for no device files."""

import importlib
import os

if "STANDIN_GPUS" in os.environ:
    importlib.import_module("pynvml")
