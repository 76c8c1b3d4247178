"""GPUs: which cards are on sale, whose turn it is on each, and what each job used and owes."""

from tycoon_hostagent.gpu.discovery import discover
from tycoon_hostagent.gpu.gpus import Gpus, GpuUse

__all__ = ["GpuUse", "Gpus", "discover"]
