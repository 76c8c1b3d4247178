"""The cards on sale: those that the agent's own CUDA_VISIBLE_DEVICES shows and that are not in MIG mode.

An index always counts as nvidia-smi does. CUDA agrees unless the cards differ and CUDA_DEVICE_ORDER is unset.
"""

import logging
import os
from collections.abc import Sequence

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.cards import CardOffer
from tycoon_hostagent import nvml

MASK = "CUDA_VISIBLE_DEVICES"
_log = logging.getLogger(__name__)


def discover() -> list[CardOffer]:
    cards = nvml.list_cards()
    by_index = any(entry.strip().isdecimal() for entry in os.environ.get(MASK, "").split(","))
    mixed = len({card.name for card in cards}) > 1
    if by_index and mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        _log.warning("%s is read in nvidia-smi's order, which may not be CUDA's. UUIDs leave no doubt.", MASK)
    for card in cards:
        if card.partitioned:
            _log.warning("GPU %d is in MIG mode, so it is not sold.", card.index)
    return [_offer(card) for card in _on_sale(cards)]


def is_unknown(offer: CardOffer) -> bool:
    """It stands for a card that has never answered, and is offered only so that its fault is seen."""
    return offer.uuid.startswith(nvml.UNKNOWN)


def rediscover(offers: Sequence[CardOffer]) -> list[CardOffer]:
    """The same offers, but for the unknown cards that now answer."""
    cards = nvml.list_cards()
    back = {o.index for o in offers if is_unknown(o)} & {card.index for card in cards if not card.fault}
    found = {card.uuid: _offer(card) for card in _on_sale(cards) if card.index in back}
    kept = {offer.uuid: offer for offer in offers if offer.index not in back}
    return sorted((found | kept).values(), key=lambda offer: offer.index)


def _offer(card: nvml.Card) -> CardOffer:
    return CardOffer(card.uuid, card.index, card.name, card.mem_bytes - card.reserved_bytes)


def cards_on_sale() -> list[nvml.Card]:
    """Those that answer."""
    return [card for card in _on_sale(nvml.list_cards()) if not card.fault]


def _on_sale(cards: Sequence[nvml.Card]) -> list[nvml.Card]:
    mask = os.environ.get(MASK)
    return [card for card in (cards if mask is None else _shown(cards, mask)) if not card.partitioned]


def _shown(cards: Sequence[nvml.Card], mask: str) -> list[nvml.Card]:
    """As in CUDA, the list ends at the first entry that names no card, or more than one."""
    shown: set[nvml.Card] = set()
    for entry in map(str.strip, mask.split(",")):
        named = _named(cards, entry)
        # A gap in the indices is a card that is closed to us, which is no reason to drop those after it.
        if not named and not (entry.isdecimal() and any(int(entry) < card.index for card in cards)):
            break
        shown.update(named)
    return sorted(shown)


def _named(cards: Sequence[nvml.Card], entry: str) -> list[nvml.Card]:
    """A UUID that matches no card may be that of any card that does not answer."""
    if entry.isdecimal():
        return [card for card in cards if card.index == int(entry)]
    if not entry.startswith("GPU-"):
        return []
    named = [card for card in cards if card.uuid.startswith(entry)]
    return [] if len(named) > 1 else named or [card for card in cards if card.fault]


def check_choice(mask: str) -> None:
    """Refuse a choice of cards unless each of its entries names one that can be sold."""
    cards = nvml.list_cards()
    for entry in map(str.strip, mask.split(",")):
        if all(card.partitioned for card in _named(cards, entry)):
            listed = ", ".join(map(_in_words, cards)) or "none"
            raise InvalidInput(
                f"{entry!r} in --gpus names no single card that can be sold. This machine has {listed}.",
                "Give indices or UUIDs between commas, `all` or `none`.",
            )


def _in_words(card: nvml.Card) -> str:
    if card.fault:
        return f"{card.index} (does not answer)"
    return f"{card.index} ({card.name}, {card.uuid}{', in MIG mode' * card.partitioned})"
