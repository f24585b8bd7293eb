"""Admission by true length: no prompt reaches an engine that cannot hold it."""

from kvfence.gateway.admission.admission import Admitter

__all__ = ["Admitter"]
