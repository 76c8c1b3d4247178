"""GPUs: what a host offers and measures, and what users are shown."""

from typing import Literal

import msgspec

IDLE_S = 10
"""A job that has run nothing on its cards for this long counts as idle."""


class CardOffer(msgspec.Struct, frozen=True):
    """`index` is as nvidia-smi counts, and `mem_bytes` is what jobs can allocate."""

    uuid: str
    index: int
    name: str
    mem_bytes: int


class Stranger(msgspec.Struct, frozen=True):
    """A process on a card that belongs to no job that was given the card. What is unknown is empty."""

    pid: int
    user: str = ""
    program: str = ""
    mem_bytes: int | None = None


class CardHolder(msgspec.Struct):
    """A job on a card. `paying` is the whole task's, in credits per hour."""

    job: int
    task: int | None
    name: str
    owner: str
    gpu_mem_bytes: int | None
    paid: float
    measured: float
    idle_s: float
    paying: float


class CardInfo(msgspec.Struct):
    """A card. `price` is that of its shared time, in credits per hour; `busy` is a part of the time."""

    uuid: str
    index: int
    name: str
    mem_bytes: int
    state: Literal["free", "shared", "held", "outside_use", "fault"]
    busy: float
    used_bytes: int
    price: float
    holders: list[CardHolder]
    strangers: list[Stranger]
    fault: str | None


class CardState(msgspec.Struct, frozen=True):
    """`busy` is the part of the time that it lately ran kernels. `fault` says why it cannot be sold."""

    uuid: str
    busy: float = 0.0
    used_bytes: int = 0
    price_micros: float = 0.0
    strangers: tuple[Stranger, ...] = ()
    fault: str | None = None
