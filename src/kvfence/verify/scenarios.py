"""The small worlds in which every state of the real classes is searched."""

from dataclasses import dataclass

from kvfence.protocol.messages import PUBLIC, Scope


@dataclass(frozen=True)
class RequestSpec:
    """One request. A `calm` one meets no fault and runs at once, which keeps a search small."""

    scope: Scope
    pages: int = 1
    calm: bool = False


@dataclass(frozen=True)
class Scenario:
    """A search's bounds. A page holds one token, a batch one page, and all requests share an id.

    Unless `routed`, the router hears nothing and cancels nothing. Each half still ends a request
    by itself at any moment, which is all that a cancellation does to it.
    """

    name: str
    requests: tuple[RequestSpec, ...]
    pages: int = 1
    ranks: int = 1
    sources: int = 1  # on each rank
    decode_limit: int = 2
    retries: int = 0
    routed: bool = False
    calm_arrive_first: bool = False  # or else at any moment; either way they reserve at any
    grows: bool = False
    shares: bool = False
    offloads: int = 0


_A, _CALM_A, _CALM_B = RequestSpec("a"), RequestSpec("a", calm=True), RequestSpec("b", calm=True)

RACE = Scenario("race", (_A, RequestSpec("b")))
LATE_WRITE = Scenario("late-write", (_A, _CALM_B), sources=2, retries=1)
TWO_RANKS = Scenario("two-ranks", (_A, _CALM_B), ranks=2, sources=2, calm_arrive_first=True)
BATCHES = Scenario("batches", (RequestSpec("a", 2),), pages=3, sources=2, retries=1, grows=True)
OVER_PREFILL = Scenario("over-prefill-limit", (RequestSpec("a", 2),), pages=2, routed=True)
OVER_DECODE = Scenario(
    "over-decode-limit", (RequestSpec("a", 2),), sources=2, decode_limit=1, routed=True
)
ROUTED = Scenario("routed", (_A, _CALM_B), routed=True)
PREFIXES = Scenario(
    "prefixes",
    (_CALM_A, _CALM_B, _CALM_A),
    pages=2,
    shares=True,
    calm_arrive_first=True,
    offloads=1,
)
PUBLIC_PREFIX = Scenario(
    "public-prefix",
    (RequestSpec(PUBLIC, calm=True), _A),
    pages=2,
    shares=True,
    calm_arrive_first=True,
)

SCENARIOS = (
    RACE,
    TWO_RANKS,
    PREFIXES,
    PUBLIC_PREFIX,
    ROUTED,
    LATE_WRITE,
    BATCHES,
    OVER_PREFILL,
    OVER_DECODE,
)

# Where each faulty design goes wrong. Its trace is the shortest in that scenario.
EXPOSED_IN = {
    "rejected-goes-on": OVER_PREFILL,
    "free-on-abort": LATE_WRITE,
    "release-on-timeout": LATE_WRITE,
    "counting-tokens": BATCHES,
    "digest-of-sent": OVER_PREFILL,
    "allocator-tags": OVER_PREFILL,
    "single-rank-ack": TWO_RANKS,
    "free-on-failure": LATE_WRITE,
    "forgotten-abort": LATE_WRITE,
    "cancel-one-half": OVER_PREFILL,
    "early-source-reuse": LATE_WRITE,
    "early-offload-reuse": PREFIXES,
    "unscoped-prefix": PREFIXES,
}
