"""Points at the fault in a piece of syntax, on one short line however long or strange the text is."""

from tycoon_core.errors import InvalidInput

_SHOWN_CHARS = 60
_LEAD_CHARS = 24


def fault_at(what: str, text: str, index: int, problem: str, hint: str = "", *, code: str) -> InvalidInput:
    """`what` is a bare noun, `index` counts from 0, and `problem` is a clause with no full stop."""
    shown = text[:_SHOWN_CHARS] + ("..." if len(text) > _SHOWN_CHARS else "")
    lead = ("..." if index > _LEAD_CHARS else "") + text[max(index - _LEAD_CHARS, 0) : index]
    after = f", after {lead!r}" if lead.strip() else ""
    detail = f"The {what} {shown!r} has a fault at character {index + 1}{after}: {problem}."
    return InvalidInput(detail, hint, code=code)


def check_length(what: str, text: str, most: int, hint: str = "", *, code: str) -> None:
    if len(text) > most:
        raise fault_at(what, text, most, f"it is longer than {most:,} characters", hint, code=code)
