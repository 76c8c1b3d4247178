"""The market as a policy: the production broker, auction and ledger, with simulated hosts and time."""

from tycoon_sim.market.replays import replay

__all__ = ["replay"]
