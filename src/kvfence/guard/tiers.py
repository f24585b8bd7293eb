"""Cache tiers beyond an engine's own prefix cache, and whether their keys hold the salt."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor, say

_RELY_ON_SALTS = frozenset({Check.REQUIRE_SALT, Check.SALT_HEADER})


class Salt(Enum):
    ADDED = auto()  # lost by the engine, and put back by `tier_salt`
    LOST = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Tier:
    """One that is not known to keep the salt by itself."""

    name: str
    salt: Salt
    way_out: str = "remove it"

    @property
    def fault(self) -> str:
        if self.salt is Salt.UNKNOWN:
            return f"{self.name} is not known to keep the salt in its keys: {self.way_out}"
        way_out = f"add {Check.TIER_SALT} to KVFENCE_GUARD_CHECKS"
        return (
            f"{self.name} leaves the salt out of its keys, so tenants share what it stores: "
            f"{way_out if self.salt is Salt.ADDED else self.way_out}"
        )


def uncovered(tiers: Iterable[Tier]) -> dict[str, str]:
    """Why `tier_salt` cannot be had, if it cannot."""
    faults = dict.fromkeys(tier.fault for tier in tiers if tier.salt is not Salt.ADDED)
    return {Check.TIER_SALT: ", and ".join(faults)} if faults else {}


def warn(monitor: Monitor, tiers: Iterable[Tier]) -> None:
    """A list of checks that asks for salts, and leaves `tier_salt` out, is told what that costs."""
    wanted = monitor.settings.wanted
    if wanted & _RELY_ON_SALTS and Check.TIER_SALT not in wanted:
        for tier in tiers:
            say(f"warning: {tier.fault}")
