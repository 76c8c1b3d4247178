"""The labels that a host finds for itself. Only the NVML binding is a stand-in."""

import os
import subprocess
import sys

import pytest

from standins import pynvml
from standins.machine import gpu_machine
from tycoon_core.messages.hosts import check_labels
from tycoon_core.selectors import parse_selector
from tycoon_hostagent.capabilities import cpu_labels, detect, kernel_version

H100 = ("NVIDIA H100 80GB HBM3", 81559)


def settings(card):
    """A card is a name and its MiB. Whatever is None fails when it is asked for."""
    if card is None:
        return {"lost": True}
    return {
        "name": card[0],
        "mem_mib": card[1] or 0,
        "unsupported": [] if card[1] else ["memory", "memory_v2"],
    }


@pytest.fixture
def gpu_labels():
    def with_cards(cards, mask=None):
        sessions = pynvml.sessions
        with (
            gpu_machine([settings(card) for card in cards or ()]) as machine,
            pytest.MonkeyPatch.context() as patch,
        ):
            if mask is not None:
                patch.setenv("CUDA_VISIBLE_DEVICES", mask)
            if cards is None:
                (machine.folder / "machine.json").unlink()
            labels = detect(4, 2**30)
        check_labels(labels)
        assert pynvml.sessions == sessions
        return {key: value for key, value in labels.items() if key.startswith("gpu")}

    return with_cards


@pytest.mark.parametrize(("gib", "mem"), [(23.47, "23.5g"), (64, "64g"), (12288, "12288g"), (0.5, "512m")])
def test_this_host_can_be_selected_by_its_labels(gib, mem):
    labels = detect(4, int(gib * 2**30))
    check_labels(labels)
    assert all(text.lower() == text for pair in labels.items() for text in pair)
    selector = f"arch={os.uname().machine},cores=4,mem={mem},mem>1M,kernel>=3.10,gpu.count>=0"
    assert all(requirement.matches(labels) for requirement in parse_selector(selector))


@pytest.mark.parametrize(
    ("release", "version"),
    [("6.8.0-45-generic", "6.8.0"), ("6.10-rc1", "6.10.0"), ("5.15.153.1-microsoft", "5.15.153"), ("x", "")],
)
def test_kernel_has_three_parts(release, version):
    assert kernel_version(release) == version


def test_feature_counts_only_if_every_core_has_it():
    core = (
        "vendor_id\t: GenuineIntel\nmodel name\t: Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz\nflags\t: fpu avx2"
    )
    assert cpu_labels(f"{core} avx512f\n\n{core}\n") == {
        "cpu.vendor": "intel",
        "cpu.model": "intel-xeon-gold-6248",
        "cpu.avx2": "true",
    }


def test_arm_cpu_is_named_from_its_codes():
    assert cpu_labels("Features\t: fp asimd sve\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n") == {
        "cpu.vendor": "arm",
        "cpu.model": "neoverse-v1",
        "cpu.asimd": "true",
        "cpu.sve": "true",
    }


def test_unreadable_cpu_claims_nothing():
    assert not any(cpu_labels("").values())


def test_cards_are_described_as_they_are_sold(gpu_labels):
    assert gpu_labels([H100, H100]) == {
        "gpu.count": "2",
        "gpu.model": "h100",
        "gpu.name": "nvidia-h100-80gb-hbm3",
        "gpu.mem": "80g",
        "gpu.driver": "570.124.06",
    }


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("Tesla V100-PCIE-16GB", "v100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("GeForce GTX 1080 Ti", "gtx-1080-ti"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA TITAN V", "titan-v"),
        ("(" + "x" * 90, "x" * 63),
        ("NVIDIA", None),
    ],
)
def test_model_is_what_people_would_type(gpu_labels, name, model):
    assert gpu_labels([(name, 1024)]).get("gpu.model") == model


def test_mixed_cards_promise_only_what_all_of_them_have(gpu_labels):
    labels = gpu_labels([H100, ("Tesla T4", 15360)])
    assert (labels["gpu.model"], labels["gpu.name"], labels["gpu.mem"]) == ("mixed", "mixed", "15g")
    assert gpu_labels([H100, ("NVIDIA H100 PCIe", 81559)])["gpu.model"] == "h100"


def test_failed_card_does_not_hide_the_others(gpu_labels):
    labels = gpu_labels([None, ("NVIDIA GB10", None)])
    assert (labels["gpu.count"], labels["gpu.model"], labels.get("gpu.mem")) == ("1", "gb10", None)


def test_labels_describe_only_the_cards_on_sale(gpu_labels):
    cards = [("Tesla T4", 15360), H100, H100]
    assert gpu_labels(cards, mask="1,2") == gpu_labels([H100, H100])
    assert gpu_labels(cards, mask="") == {"gpu.count": "0"}


@pytest.mark.parametrize("cards", [[], [None], None], ids=["no cards", "failed card", "failed driver"])
def test_host_without_a_working_card_says_so(gpu_labels, cards):
    assert gpu_labels(cards) == {"gpu.count": "0"}


@pytest.mark.skipif(
    any(map(os.path.exists, ["/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg"])), reason="has a driver"
)
def test_host_without_a_driver_does_not_import_the_binding():
    program = "import sys, tycoon_hostagent.capabilities as c; c.detect(1, 1); print('pynvml' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
