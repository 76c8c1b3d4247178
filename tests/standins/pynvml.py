"""Stands in for the NVML binding, for the machine in the folder that STANDIN_GPUS names.

It keeps NVML's awkward ways: utilisation comes in coarse samples, is averaged since the timestamp given,
omits idle processes, and is an error when there is none; and a card may lack any call, or fall off the bus.
"""

import json
import os
import threading
import time
from types import SimpleNamespace

if __package__:
    from .silicon import Replay, Silicon
else:
    from silicon import Replay, Silicon

NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_FUNCTION_NOT_FOUND = 13
NVML_ERROR_GPU_IS_LOST = 15
NVML_ERROR_RESET_REQUIRED = 16
NVML_COMPUTEMODE_PROHIBITED = 2
NVML_DEVICE_MIG_ENABLE = 1
nvmlMemory_v2 = 0x02000028
c_nvmlSetMemoryLimits_v1_t = SimpleNamespace

sessions = 0
_replays = {}
_lock = threading.Lock()
_EPOCH = time.time() - time.monotonic()


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__("GPU is lost" if value == NVML_ERROR_GPU_IS_LOST else f"Error {value}")
        self.value = value


def _path(name):
    return os.path.join(os.environ["STANDIN_GPUS"], name)


def _machine():
    try:
        with open(_path("machine.json")) as file:
            return json.load(file)
    except FileNotFoundError:
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED) from None


def _card(index, call=""):
    if not sessions:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)
    cards = _machine()["cards"]
    if index >= len(cards):
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    if cards[index].get("hung"):
        time.sleep(0.05)
        return _card(index, call)
    if cards[index].get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    if cards[index].get("forbidden"):
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    if call in cards[index].get("unsupported", ()):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return cards[index]


def _replay(card):
    path, machine = _path(card["uuid"]), _machine()
    with _lock:
        if path not in _replays:
            _replays[path] = Replay(path, Silicon(machine["began"], machine["period_s"], machine["lumpy"]))
        return _replays[path].catch_up(time.monotonic())


def _is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _memory_by_pid(card):
    return {pid: used for pid, used in _replay(card).mem_bytes.items() if _is_alive(pid)}


def nvmlInit():
    global sessions  # noqa: PLW0603  # NVML counts its initialisations for the whole process.
    _machine()
    sessions += 1


def nvmlShutdown():
    global sessions  # noqa: PLW0603
    sessions -= 1


def nvmlSystemGetDriverVersion():
    return _machine()["driver"]


def nvmlDeviceGetCount():
    return len(_machine()["cards"])


def nvmlDeviceGetHandleByIndex(index):
    _card(index)
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    for index, card in enumerate(_machine()["cards"]):
        if card["uuid"].encode() == uuid:
            return nvmlDeviceGetHandleByIndex(index)
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def nvmlDeviceGetUUID(handle):
    return _card(handle)["uuid"]


def nvmlDeviceGetName(handle):
    return _card(handle)["name"]


def nvmlDeviceGetMinorNumber(handle):
    return _card(handle, "minor").get("minor", handle)


def nvmlDeviceGetComputeMode(handle):
    return _card(handle).get("compute_mode", 0)


def nvmlDeviceGetMigMode(handle):
    if "mig" not in (card := _card(handle)):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return [int(card["mig"])] * 2


def nvmlDeviceGetMemoryInfo(handle, version=None):
    card = _card(handle, "memory_v2" if version else "memory")
    total, reserved = card["mem_mib"] << 20, card.get("reserved_mib", 0) << 20
    used = sum(_memory_by_pid(card).values())
    if version:
        return SimpleNamespace(total=total, reserved=reserved, used=used, free=total - reserved - used)
    return SimpleNamespace(total=total, used=used + reserved, free=total - reserved - used)


def nvmlDeviceGetComputeRunningProcesses(handle):
    card, shift = _card(handle, "processes"), _machine()["pid_shift"]
    hidden = "process_memory" in card.get("unsupported", ())
    return [
        SimpleNamespace(pid=pid + shift, usedGpuMemory=None if hidden else used)
        for pid, used in _memory_by_pid(card).items()
    ]


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    drawing = _card(handle, "processes").get("graphics", ())
    return [SimpleNamespace(pid=pid, usedGpuMemory=mib << 20) for pid, mib in drawing]


def nvmlDeviceGetUtilizationRates(handle):
    samples = _replay(_card(handle, "rates")).silicon.samples
    return SimpleNamespace(gpu=round(100 * sum(samples[-1][1].values())) if samples else 0, memory=0)


def nvmlDeviceGetProcessUtilization(handle, timeStamp):
    kept, shift = _replay(_card(handle, "process_use")).silicon.samples, _machine()["pid_shift"]
    samples = [(stamp, parts) for at, parts in list(kept) if (stamp := int((at + _EPOCH) * 1e6)) > timeStamp]
    last_seen = {pid: stamp for stamp, parts in samples for pid in parts}
    if not last_seen:
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return [
        SimpleNamespace(
            pid=pid + shift,
            timeStamp=stamp,
            smUtil=round(100 * sum(parts.get(pid, 0) for _, parts in samples) / len(samples)),
        )
        for pid, stamp in last_seen.items()
    ]


def nvmlDeviceSetMemoryLimits_v1(device, limits):
    """It only keeps a record, in the file `limits`."""
    if int(_machine()["driver"].partition(".")[0]) < 615:
        raise NVMLError(NVML_ERROR_FUNCTION_NOT_FOUND)
    with open(_path("limits"), "a") as record:
        print(_card(device)["uuid"], limits.nameSpace.decode(), limits.hardLimit, file=record)
