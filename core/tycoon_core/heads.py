"""How a bank or a broker tells its callers where all the heads are: pairs of SERVICE=URL in one header."""

from collections.abc import Iterable, Mapping

from tycoon_core.tokens import BANK, BROKER

HEADER = "Tycoon-Heads"
SERVICES = (BROKER, BANK)
STANDBY = "standby"
"""The code of a refusal by a process that hears from the leader, and below, by one that no longer does."""
TAKING_OVER = "taking_over"


def spell(heads: Iterable[Mapping[str, str]]) -> str:
    return " ".join(f"{service}={head[service]}" for head in heads for service in SERVICES)


def urls_of(service: str, text: str) -> list[str]:
    pairs = (word.partition("=") for word in text.split())
    return [url for name, _, url in pairs if name == service]
