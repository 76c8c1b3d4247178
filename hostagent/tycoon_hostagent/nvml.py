"""The host's NVIDIA cards. A missing or broken driver means no cards, never an error.

The binding takes megabytes, so a host with no driver never imports it.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

# A container may have only the device, and WSL has only the last.
_DRIVER_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")


class Card(NamedTuple):
    index: int  # type: ignore[assignment]  # It hides tuple.index, which a record has no use for.
    """In PCI order, as nvidia-smi counts."""
    uuid: str
    name: str
    mem_bytes: int
    """0 if the card reports no memory of its own."""


def list_cards() -> list[Card]:
    """The cards that answer. One that has failed, or that this process may not use, is left out."""
    cards = []
    with _binding() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            with contextlib.suppress(nvml.NVMLError, UnicodeDecodeError):
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
                mem_bytes = 0
                with contextlib.suppress(nvml.NVMLError):
                    mem_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
                cards.append(Card(index, uuid, name, mem_bytes))
    return cards


def driver_version() -> str:
    """Such as `570.124.06`, or "" if no driver answers."""
    with _binding() as nvml:
        if nvml:
            return str(nvml.nvmlSystemGetDriverVersion())
    return ""


@contextlib.contextmanager
def _binding() -> Iterator[Any]:
    """The initialised binding, or None. An error from NVML ends the block quietly."""
    nvml = _start()
    if nvml is None:
        yield None
        return
    with contextlib.suppress(nvml.NVMLError):
        try:
            yield nvml
        finally:
            nvml.nvmlShutdown()


def _start() -> Any:
    if "pynvml" not in sys.modules and not any(map(os.path.exists, _DRIVER_PATHS)):
        return None
    with contextlib.suppress(ImportError):
        import pynvml  # type: ignore[import-untyped]

        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml
    return None
