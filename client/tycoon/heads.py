"""Where a cluster's banks and brokers are, as their own replies tell. Without a standby it stays empty."""

from collections.abc import Callable

from tycoon_core import heads, tls

_MOST = 16


class Heads:
    """`urls` has each service's, with the one that answered last in front."""

    def __init__(self) -> None:
        self.urls: dict[str, list[str]] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._heard: dict[str, str] = {}

    def candidates(self, audience: str, given: str) -> list[str]:
        known = self.urls.get(audience)
        return list(dict.fromkeys([known[0], given, *known])) if known else [given]

    def learn(self, text: str, source: str) -> None:
        """Another machine's loopback is not this one's, so such a URL is believed only from loopback."""
        if not text or self._heard.get(source) == text:
            return
        self._heard[source] = text
        schemes = ("https://",) if tls.is_secure(source) else ("https://", "http://127.0.0.1:")
        for service in heads.SERVICES:
            told = [url for url in heads.urls_of(service, text) if url.startswith(schemes)][:_MOST]
            self._set(service, [*self.urls.get(service, [])[:1], *told])

    def prefer(self, audience: str, url: str) -> None:
        if (known := self.urls.get(audience)) and known[0] != url:
            self._set(audience, [url, *known])

    def _set(self, service: str, urls: list[str]) -> None:
        if (urls := list(dict.fromkeys(urls))) != self.urls.get(service, []):
            self.urls[service] = urls
            self.on_change()
