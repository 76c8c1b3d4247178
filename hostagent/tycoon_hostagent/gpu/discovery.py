"""The cards on sale: those that the agent's own CUDA_VISIBLE_DEVICES shows and that are not in MIG mode.

An index always counts as nvidia-smi does. CUDA agrees unless the cards differ and CUDA_DEVICE_ORDER is unset.
"""

import logging
import os
from collections.abc import Sequence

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
    return [
        CardOffer(card.uuid, card.index, card.name, card.mem_bytes - card.reserved_bytes)
        for card in _on_sale(cards)
    ]


def cards_on_sale() -> list[nvml.Card]:
    return _on_sale(nvml.list_cards())


def _on_sale(cards: Sequence[nvml.Card]) -> list[nvml.Card]:
    mask = os.environ.get(MASK)
    return [card for card in (cards if mask is None else _shown(cards, mask)) if not card.partitioned]


def _shown(cards: Sequence[nvml.Card], mask: str) -> list[nvml.Card]:
    """As in CUDA, the list ends at the first entry that names no card, or more than one."""
    shown: set[nvml.Card] = set()
    for entry in map(str.strip, mask.split(",")):
        if entry.isdecimal() and any(int(entry) <= card.index for card in cards):
            # A gap in the indices is a card that has failed, which is no reason to drop those after it.
            shown.update(card for card in cards if card.index == int(entry))
        elif entry.startswith("GPU-") and len(named := [c for c in cards if c.uuid.startswith(entry)]) == 1:
            shown.update(named)
        else:
            break
    return sorted(shown)
