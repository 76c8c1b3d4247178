"""The host's NVIDIA cards. A missing or broken driver means no cards, never an error.

The binding takes megabytes, so a host with no driver never imports it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# A container may have only the device, and WSL has only the last.
_DRIVER_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")
UNKNOWN = "unknown"
_SHORTEST_SAMPLE_S = 0.2
_LONGEST_SAMPLE_S = 1.2
"""NVML samples a card every 1/6 to 1 s, depending on the model."""


class Card(NamedTuple):
    index: int  # type: ignore[assignment]  # It hides tuple.index, which a record has no use for.
    """In PCI order, as nvidia-smi counts."""
    uuid: str
    name: str
    mem_bytes: int
    """0 if the card reports no memory of its own."""
    reserved_bytes: int = 0
    """The part of `mem_bytes` that the driver keeps."""
    device: str = ""
    partitioned: bool = False
    """In MIG mode, where programs cannot use the card as a whole."""
    fault: str = ""
    """Why it does not answer. Then only its index is known, and its `uuid` starts with UNKNOWN."""


class Process(NamedTuple):
    mem_bytes: int | None
    computes: bool
    """Otherwise it only draws."""


class Activity(NamedTuple):
    """The parts of the time since the last activity, up to `age_s` ago, in which kernels ran."""

    age_s: float
    busy: float
    by_pid: dict[int, float] | None
    """None if the driver does not say whose they were."""


class Reading(NamedTuple):
    used_bytes: int
    processes: dict[int, Process]
    activity: Activity | None
    """None until the driver has sampled the card again."""


class CardFault(Exception):
    """The card cannot run jobs, for the reason given."""


def list_cards() -> list[Card]:
    """A card that this process may not use is left out."""
    cards = []
    with _binding() as nvml:
        for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
            try:
                cards.append(_describe(nvml, index))
            except (nvml.NVMLError, UnicodeDecodeError) as error:
                if getattr(error, "value", None) != nvml.NVML_ERROR_NO_PERMISSION:
                    cards.append(Card(index, f"{UNKNOWN}-{index}", UNKNOWN, 0, fault=_quote(error)))
    return cards


def driver_version() -> str:
    """Such as `570.124.06`, or "" if no driver answers."""
    with _binding() as nvml:
        if nvml:
            return str(nvml.nvmlSystemGetDriverVersion())
    return ""


class Sensor:
    """Reads one card. Any call may block, so it belongs on a thread, and on one at a time."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._nvml: Any = None
        self._seen_until = time.time()

    def read(self) -> Reading:
        with self._card() as (nvml, card):
            if _optional(nvml, nvml.nvmlDeviceGetComputeMode, card) == nvml.NVML_COMPUTEMODE_PROHIBITED:
                raise CardFault("Its compute mode is Prohibited.")
            if _is_partitioned(nvml, card):
                raise CardFault("It is in MIG mode.")
            activity = self._activity(nvml, card)
            listings = {
                False: nvml.nvmlDeviceGetGraphicsRunningProcesses,
                True: nvml.nvmlDeviceGetComputeRunningProcesses,
            }
            processes = {
                process.pid: Process(process.usedGpuMemory, computes)
                for computes, listing in listings.items()
                for process in _optional(nvml, listing, card) or ()
            }
            memory = _memory(nvml, card)
            return Reading(memory.used if memory else 0, processes, activity)

    def limit_memory(self, cgroup: str, mem_bytes: int) -> bool:
        """Have the driver refuse a cgroup more memory. That takes root and r615; says whether it worked."""
        with contextlib.suppress(CardFault), self._card() as (nvml, card):
            if hasattr(nvml, "nvmlDeviceSetMemoryLimits_v1"):
                limits = nvml.c_nvmlSetMemoryLimits_v1_t(
                    nameSpace=os.fsencode(cgroup), softLimit=mem_bytes, hardLimit=mem_bytes
                )
                nvml.nvmlDeviceSetMemoryLimits_v1(card, limits)
                return True
        return False

    @contextlib.contextmanager
    def _card(self) -> Iterator[tuple[Any, Any]]:
        # NVML stays initialised until the process ends: a shutdown would pull it from under a blocked call.
        nvml = self._nvml = self._nvml or _start()
        if nvml is None:
            raise CardFault("The NVIDIA driver does not answer.")
        try:
            yield nvml, nvml.nvmlDeviceGetHandleByUUID(self._uuid.encode())
        except nvml.NVMLError as error:
            raise CardFault(_quote(error)) from error

    def _activity(self, nvml: Any, card: Any) -> Activity | None:
        now, since = time.time(), self._seen_until
        samples = [
            sample
            for sample in _optional(nvml, nvml.nvmlDeviceGetProcessUtilization, card, int(since * 1e6)) or ()
            if sample.smUtil <= 100 and sample.timeStamp / 1e6 > since  # Some drivers pad with garbage.
        ]
        if samples:
            self._seen_until = min(max(sample.timeStamp + 1 for sample in samples) / 1e6, time.time())
            by_pid = {sample.pid: sample.smUtil / 100 for sample in samples}
            total = max(1, sum(by_pid.values()))
            by_pid = {pid: part / total for pid, part in by_pid.items()}
            return Activity(max(0, now - self._seen_until), sum(by_pid.values()), by_pid)
        # No samples: the card is idle, or the next one is not due, or this driver has none to give.
        rates = _optional(nvml, nvml.nvmlDeviceGetUtilizationRates, card)
        busy = rates.gpu / 100 if rates else 1.0
        waits_s = _LONGEST_SAMPLE_S if busy else _SHORTEST_SAMPLE_S
        if 0 <= now - since <= waits_s:
            return None
        self._seen_until = now - _SHORTEST_SAMPLE_S
        return Activity(_SHORTEST_SAMPLE_S, busy, None if busy else {})


def _quote(error: Exception) -> str:
    return f"NVML says: {error}."


def _describe(nvml: Any, index: int) -> Card:
    card = nvml.nvmlDeviceGetHandleByIndex(index)
    memory, minor = _memory(nvml, card), _optional(nvml, nvml.nvmlDeviceGetMinorNumber, card)
    return Card(
        index,
        nvml.nvmlDeviceGetUUID(card),
        nvml.nvmlDeviceGetName(card),
        memory.total if memory else 0,
        getattr(memory, "reserved", 0),
        "" if minor is None else f"/dev/nvidia{minor}",
        _is_partitioned(nvml, card),
    )


def _memory(nvml: Any, card: Any) -> Any:
    """Drivers before r510 have only the first version, which counts reserved memory as used."""
    ask = nvml.nvmlDeviceGetMemoryInfo
    return _optional(nvml, ask, card, nvml.nvmlMemory_v2) or _optional(nvml, ask, card)


def _is_partitioned(nvml: Any, card: Any) -> bool:
    modes = _optional(nvml, nvml.nvmlDeviceGetMigMode, card)
    return bool(modes and modes[0] == nvml.NVML_DEVICE_MIG_ENABLE)


def _optional(nvml: Any, ask: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None if this card or driver has none. A card that is out of order still raises."""
    try:
        return ask(*arguments)
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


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
