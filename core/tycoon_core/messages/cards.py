"""GPUs: what a host offers and measures, and what users are shown."""

import msgspec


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


class CardState(msgspec.Struct, frozen=True):
    """`busy` is the part of the time that it lately ran kernels. `fault` says why it cannot be sold."""

    uuid: str
    busy: float = 0.0
    used_bytes: int = 0
    price_micros: float = 0.0
    strangers: tuple[Stranger, ...] = ()
    fault: str | None = None
