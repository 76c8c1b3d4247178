"""The table of GPUs: who is on each card, their paid and measured shares, and who should not be there."""

from collections.abc import Iterator, Sequence

from tycoon_cli import display
from tycoon_core.messages.cards import IDLE_S, CardInfo
from tycoon_core.messages.hosts import HostInfo
from tycoon_core.money import format_credits
from tycoon_core.units import format_duration, format_size

_HEADERS = (
    "HOST",
    "GPU",
    "STATE",
    "BUSY",
    "MEMORY",
    "JOB",
    "OWNER",
    "PAID",
    "MEASURED",
    "PAYING cr/h",
    "NOTE",
)


def print_cards(hosts: Sequence[HostInfo]) -> None:
    rows = [
        [host.name, str(card.index), card.state.replace("_", " "), f"{card.busy:.0%}", _memory(card), *user]
        for host in hosts
        for card in host.cards
        for user in list(_users(card)) or [["-"] * 5 + [card.fault or card.name]]
    ]
    if rows:
        print()
        display.print_table(_HEADERS, rows)


def _memory(card: CardInfo) -> str:
    return f"{card.used_bytes / 2**30:.1f}/{card.mem_bytes / 2**30:.0f} GiB"


def _users(card: CardInfo) -> Iterator[list[str]]:
    for holder in card.holders:
        notes = [holder.name, card.fault]
        if holder.gpu_mem_bytes:
            notes.append(f"may use {format_size(holder.gpu_mem_bytes)}")
        if holder.idle_s >= IDLE_S:
            notes.append(f"idle for {format_duration(holder.idle_s)}")
        job = str(holder.job) if holder.task is None else f"{holder.job}[{holder.task}]"
        shares = (f"{holder.paid:.2f}", f"{holder.measured:.2f}", format_credits(holder.paying))
        yield [job, holder.owner, *shares, "; ".join(filter(None, notes))]
    for each in card.strangers:
        facts = (f"pid {each.pid}", each.program, format_size(each.mem_bytes) if each.mem_bytes else "")
        yield ["none", each.user or "-", "-", "-", "-", f"outside Tycoon: {', '.join(filter(None, facts))}"]
