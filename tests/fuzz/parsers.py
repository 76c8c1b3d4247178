"""Every parser's target."""

from fuzz import messages, texts, uploads
from fuzz.targets import TARGETS

__all__ = ["TARGETS", "messages", "texts", "uploads"]
