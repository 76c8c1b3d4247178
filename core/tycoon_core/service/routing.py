"""Finds what answers a method and a path. aiohttp's own router costs a third as much again as its HTTP."""

import re
from collections import defaultdict
from typing import Generic, TypeVar
from urllib.parse import unquote

T = TypeVar("T")
PATH_PARAMETER = re.compile(r"\{(\w+)\}")


class Router(Generic[T]):
    def __init__(self) -> None:
        self._fixed: dict[tuple[str, str], T] = {}
        self._patterns = defaultdict[str, list[tuple[re.Pattern[str], T]]](list)
        self._methods: set[str] = set()

    def add(self, method: str, path: str, target: T) -> None:
        self._methods.add(method)
        if PATH_PARAMETER.search(path):
            self._patterns[method].append((re.compile(PATH_PARAMETER.sub(r"(?P<\1>[^/]+)", path)), target))
        else:
            self._fixed[method, path] = target

    def find(self, method: str, path: str) -> tuple[T, dict[str, str]] | None:
        """With the path's parameters. In `path`, only a quoted slash or percent sign is still quoted."""
        if target := self._fixed.get((method, path)):
            return target, {}
        for pattern, target in self._patterns.get(method, ()):
            if match := pattern.fullmatch(path):
                found = match.groupdict()
                return target, {name: unquote(found[name]) for name in found} if "%" in path else found
        return None

    def methods_of(self, path: str) -> list[str]:
        return sorted(method for method in self._methods - {"HEAD"} if self.find(method, path))
