"""A route's proof states, the events that change them, and the operator's messages."""

from dataclasses import dataclass
from enum import StrEnum

from kvfence.gateway.proof.experiment import SaltResult
from kvfence.wire.messages import Route


class RouteState(StrEnum):
    UNPROVEN = "unproven"
    OPEN = "open"
    LEAKING = "leaking"
    ABSENT = "absent"
    UNCHECKED = "unchecked"  # verify_salt = false

    @property
    def serves(self) -> bool:
        return self in (RouteState.OPEN, RouteState.UNCHECKED)


class Attempt(StrEnum):
    """How an attempt at a proof ended."""

    OPENED = "opened"
    HELD = "held"
    LEAKED = "leaked"
    ABSENT = "absent"
    MISSED = "missed"  # the same salt did not hit, or not reliably
    SUSPECT = "suspect"
    ERROR = "error"
    CLOSED = "closed"  # no attempt: an outage or a new engine ended the proof's validity


@dataclass(frozen=True)
class ProofEvent:
    kind: Attempt
    model: str
    route: Route
    shape: str
    detail: str = ""  # in our own words: never a prompt, a salt or an upstream's text


PENDING = "its isolation between tenants is not proven yet"
NO_PROOF = (
    "a marker isolates this upstream, and only requests with or without function tools and a"
    " system text can be proven; leave that part out, or use an upstream that honours salts"
)
NO_ROUTE = "the upstream does not have this route"


def why_closed(result: SaltResult, marker: bool) -> str:
    if result is SaltResult.LEAK and marker:
        return (
            "one marker's prompt hit another's cache, so the chat template puts part of such a"
            " request before the marker; use a template that does not, or an upstream that"
            " honours salts"
        )
    if result is SaltResult.LEAK:
        return (
            "one salt's prompt hit another's cache, so the upstream loses the salt on this route;"
            " on SGLang turn on the guard's `salt_header`, for Dynamo set"
            ' `salt_header = "x-tenant-id"` here, or else use another route or router,'
            ' or set `isolation = "marker"` for this upstream'
        )
    if result is SaltResult.SUSPECT:
        return "a fresh salt seemed to hit the cache, and the proof will be run again"
    seen = "never hit" if result is SaltResult.NO_HIT else "did not reliably hit"
    return (
        f"a repeated prompt {seen} the cache even under the same salt, so isolation cannot be"
        " shown; have the engine report counts (SGLang: --enable-cache-report, vLLM:"
        " --enable-prompt-tokens-details) or, if it has no cache, set `verify_salt = false`"
    )
