"""Classes of prompts, and the policy that they set for a request.

A request can be in several classes: its tenant's, its key's and those in its header. Their demands
add up, so a no-reuse tenant that asks for dedicated capacity does not get cache reuse back.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Handling

HEADER = "x-kvfence-class"


@dataclass(frozen=True, slots=True)
class ClassPolicy:
    """What the classes in force demand. `name` is one of a few fixed words, fit for a log."""

    name: str
    fresh: bool
    dedicated: bool
    refused: bool

    def __or__(self, other: "ClassPolicy") -> "ClassPolicy":
        return _policy(
            self.fresh or other.fresh,
            self.dedicated or other.dedicated,
            self.refused or other.refused,
        )


@cache
def _policy(fresh: bool, dedicated: bool, refused: bool) -> ClassPolicy:
    demands = ["dedicated"] * dedicated + ["no-reuse"] * fresh
    return ClassPolicy(
        "refuse" if refused else "+".join(demands) or "shared", fresh, dedicated, refused
    )


def table(custom: Mapping[str, Handling]) -> dict[str, ClassPolicy]:
    """Every class by name: the operator's, and the four that are named for their handling."""
    named = {**custom, **{handling.value: handling for handling in Handling}}
    return {
        name: _policy(h is Handling.NO_REUSE, h is Handling.DEDICATED, h is Handling.REFUSE)
        for name, h in named.items()
    }


def decide(
    classes: Mapping[str, ClassPolicy], policy: ClassPolicy, asked: str | None
) -> ClassPolicy:
    """Add the classes that a request's header names to those of its principal."""
    if asked is not None:
        # A client and a proxy in front of us may each have added the header.
        for name in {part.strip() for part in asked.split(",")}:
            found = classes.get(name) or classes.get(name.lower())
            if found is None:
                raise Refusal(400, "unknown_class", f"The {HEADER} header names no known class.")
            policy |= found
    if policy.refused:
        raise Refusal(403, "class_refused", "Prompts of this class are not served here.")
    return policy
