"""A keyed digest of KV bytes, computed where they lie. docs/internals/guard.md has its bound."""

from kvfence.guard.digest.digester import Digester, Pending
from kvfence.guard.digest.plan import Buffer, Plan, Region

__all__ = ["Buffer", "Digester", "Pending", "Plan", "Region"]
