"""What every part of Tycoon shares: money, units, messages, signing, errors and market maths."""

__version__ = "0.3.0"
