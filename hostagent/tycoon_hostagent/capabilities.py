"""The labels that a host finds for itself.

Each is a valid label in lower case, and holds on every core and card, since a job may get any of them. What
cannot be found out is left out.
"""

import math
import os
import platform
import re
from collections.abc import Iterable
from itertools import takewhile

from tycoon_core.selectors import MAX_LABEL_CHARS
from tycoon_hostagent import nvml, procfs
from tycoon_hostagent.gpu.discovery import cards_on_sale

_X86_FEATURES = """
    sse4_1 sse4_2 avx avx2 fma f16c bmi2 aes vaes sha_ni avx_vnni avx512f avx512bw avx512dq avx512vl
    avx512_vnni avx512_bf16 avx512_fp16 amx_tile amx_bf16 amx_int8 vmx svm
"""
_ARM_FEATURES = "asimd asimddp asimdhp sve sve2 sme bf16 i8mm atomics aes sha2"
_FEATURES = frozenset(f"{_X86_FEATURES} {_ARM_FEATURES}".split())
_VENDORS = {
    "GenuineIntel": "intel",
    "AuthenticAMD": "amd",
    "0x41": "arm",
    "0x46": "fujitsu",
    "0x48": "hisilicon",
    "0x4e": "nvidia",
    "0x51": "qualcomm",
    "0x61": "apple",
    "0xc0": "ampere",
}
_ARM_MODELS = {
    "0x41 0xd0c": "neoverse-n1",
    "0x41 0xd49": "neoverse-n2",
    "0x41 0xd40": "neoverse-v1",
    "0x41 0xd4f": "neoverse-v2",
}
_CPU_NOISE = r"(?i)\((?:r|tm)\)|@.*|\b(?:cpu|processor|\d+-cores?)\b"
_GPU_BRANDS = ("nvidia", "geforce", "tesla", "quadro", "grid")
_GPU_DETAIL = r"\d+gb|generation|blackwell|laptop|with"


def detect(cores: int, mem_bytes: int) -> dict[str, str]:
    system = os.uname()
    labels = {
        "arch": system.machine,
        **_os_labels(),
        "kernel": kernel_version(system.release),
        **cpu_labels(procfs.read("/proc/cpuinfo").decode(errors="replace")),
        "cores": str(cores),
        "mem": f"{round(mem_bytes / 2**30, 1):.10g}g" if mem_bytes >= 2**30 else f"{mem_bytes >> 20}m",
        **_gpu_labels(),
    }
    return {key: slug for key, value in labels.items() if (slug := _slug(value))}


def kernel_version(release: str) -> str:
    """Always in three parts, which is what makes a selector put 6.10 after 6.8."""
    numbers = re.findall(r"[0-9]+", re.split(r"[^0-9.]", release)[0])
    return ".".join([*numbers, "0", "0"][:3]) if numbers else ""


def cpu_labels(cpuinfo: str) -> dict[str, str]:
    fields: dict[str, set[str]] = {}
    for line in cpuinfo.splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), set()).add(value.strip())
    vendor = _common(fields.get("vendor_id") or fields.get("CPU implementer", ()))
    part = _common(fields.get("CPU part", ()))
    model = _ARM_MODELS.get(f"{vendor} {part}") or _common(fields.get("model name", ())) or part
    flags = fields.get("flags") or fields.get("Features") or {""}
    return {
        "cpu.vendor": _slug(_VENDORS.get(vendor, vendor)),
        "cpu.model": _slug(re.sub(_CPU_NOISE, " ", model)),
        **{f"cpu.{name}": "true" for name in sorted(_FEATURES.intersection(*map(str.split, flags)))},
    }


def _os_labels() -> dict[str, str]:
    try:
        release = platform.freedesktop_os_release()
    except (OSError, UnicodeDecodeError):
        return {}
    return {"os": release["ID"], "os.version": release.get("VERSION_ID", "")}


def _gpu_labels() -> dict[str, str]:
    cards = cards_on_sale()
    if not cards:
        return {"gpu.count": "0"}
    # Cards report a little less than they are sold with: an "80 GB" H100 has 79.6 GiB, and `gpu.mem>=80G`
    # is meant to find it.
    mem_gib = math.ceil(min(card.mem_bytes for card in cards) / 2**30)
    return {
        "gpu.count": str(len(cards)),
        "gpu.model": _common(_gpu_model(card.name) for card in cards),
        "gpu.name": _common(card.name for card in cards),
        "gpu.mem": f"{mem_gib}g" if mem_gib else "",
        "gpu.driver": nvml.driver_version(),
    }


def _gpu_model(name: str) -> str:
    words = [word for word in _slug(name).split("-") if word not in _GPU_BRANDS]
    if words and not words[0].isalpha():  # After a number like A100 come only the board and the memory.
        return words[0]
    return "-".join(takewhile(lambda word: not re.fullmatch(_GPU_DETAIL, word), words))


def _common(values: Iterable[str]) -> str:
    distinct = set(values)
    return "mixed" if len(distinct) > 1 else "".join(distinct)


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower()).lstrip("-_.")[:MAX_LABEL_CHARS].rstrip("-")
