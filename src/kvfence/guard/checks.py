"""The guard's checks, which an operator may name one by one, and what each depends on."""

from collections.abc import Iterable, Mapping
from enum import StrEnum


class Check(StrEnum):
    ADMISSION = "admission"
    TAGS = "tags"
    SEALS = "seals"
    QUARANTINE = "quarantine"
    SWEEP = "sweep"
    STRICT = "strict"
    WIPE = "wipe"
    REQUIRE_SALT = "require_salt"
    PREFILL_HOSTS = "prefill_hosts"
    SALT_HEADER = "salt_header"
    TIER_SALT = "tier_salt"


# These read no KV bytes and follow no pages, so they work on any layout and transport.
STAND_ALONE = frozenset(
    {Check.ADMISSION, Check.REQUIRE_SALT, Check.PREFILL_HOSTS, Check.SALT_HEADER, Check.TIER_SALT}
)
ON_PAGES = frozenset(Check) - STAND_ALONE
ON_BYTES = frozenset({Check.SEALS, Check.SWEEP, Check.STRICT, Check.WIPE})
ON_TRANSFERS = frozenset({Check.SEALS, Check.QUARANTINE})

NEEDS: Mapping[Check, frozenset[Check]] = {
    Check.SEALS: frozenset({Check.TAGS, Check.QUARANTINE}),
    Check.QUARANTINE: frozenset({Check.TAGS, Check.SEALS}),
    Check.SWEEP: frozenset({Check.TAGS}),
    Check.STRICT: frozenset({Check.TAGS, Check.SWEEP}),
    Check.WIPE: frozenset({Check.TAGS}),
}


def without(checks: frozenset[Check], lost: Iterable[str]) -> frozenset[Check]:
    """What is left of the checks once these, and those that need them, are taken away."""
    gone = frozenset(lost)
    return frozenset(c for c in checks if c not in gone and gone.isdisjoint(NEEDS.get(c, ())))


def listed(checks: Iterable[Check], between: str = ",") -> str:
    """In one order, as KVFENCE_GUARD_CHECKS takes them."""
    chosen = frozenset(checks)
    return between.join(check for check in Check if check in chosen)
