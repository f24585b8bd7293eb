"""A seeded stress run of the protocol's own classes, over a fake network and fake pools."""

from kvfence.verify.stress.run import StressResult, stress

__all__ = ["StressResult", "stress"]
