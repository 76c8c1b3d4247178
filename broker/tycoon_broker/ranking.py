"""A dictionary that also keeps its values in order."""

from bisect import bisect_left, insort
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V", bound=tuple[Any, ...])


class Ranking(Generic[K, V]):
    """No two values may be equal. Read `of` and `ordered` freely, but change them only by the methods."""

    def __init__(self) -> None:
        self.of: dict[K, V] = {}
        self.ordered: list[V] = []

    def put(self, key: K, value: V) -> None:
        self.discard(key)
        self.of[key] = value
        insort(self.ordered, value)

    def discard(self, key: K) -> None:
        if value := self.of.pop(key, None):
            del self.ordered[bisect_left(self.ordered, value)]
