"""A seeded stress run of the protocol's own classes, over a fake network and fake pools."""

from kvfence.verify.stress.run import Outcome, stress

__all__ = ["Outcome", "stress"]
