"""What a history holds. These are a stored format: add fields with defaults, change none."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from kvfence.wire.messages import Ending, Route

FORMAT = "kvfence-history"
VERSION = 1
DEFAULT_ALPHA = 1e-8

Count = Annotated[int, Meta(ge=0, lt=2**40)]
Seconds = Annotated[float, Meta(ge=0, lt=1e9)]


class _Record(
    Struct, tag_field="record", tag=str.lower, frozen=True, kw_only=True, omit_defaults=True
):
    pass


class Header(_Record, frozen=True, kw_only=True):
    format: str
    version: int
    kvfence: str
    started: str
    url: str
    accounts: tuple[str, ...]
    probes: tuple[str, ...]
    routes: tuple[Route, ...]
    routes_named: bool = False  # by the user, so a route that does not answer is not a skip
    probes_named: bool = False
    salted: bool = False
    disruptive: bool = False
    cache_delay: Seconds | None = None  # None: there were no late reads
    alpha: Annotated[float, Meta(gt=0, lt=1)] = DEFAULT_ALPHA
    # A steady difference under this is no cache hit. 0 in histories judged without such a floor.
    least_saving: Seconds = 0.0
    timing_rules: int = 1  # a history is judged by the rules that stopped its trials


class Served(_Record, frozen=True, kw_only=True):
    """What is known of a route that answers. A later record replaces an earlier one."""

    route: Route
    model: str
    stream: bool
    reply_tokens: Count
    context_length: Count | None = None
    context_given: bool = False
    provider: str | None = None
    own_models: bool = False  # the accounts' models differ, and `model` is the first account's


class Unserved(_Record, frozen=True, kw_only=True):
    route: Route
    reason: str
    absent: bool  # the endpoint says that it has no such route, as against failing on it


class Step(StrEnum):
    DISCOVER = "discover"
    CONTROL = "control"
    FILL = "fill"
    TAIL = "tail"
    HEAD = "head"
    EDGE = "edge"
    BLIND = "blind"
    CONCURRENT = "concurrent"
    PLANT = "plant"  # markers outside the user's text
    PRIME = "prime"  # a long prefix, for a later request to hit
    HIT = "hit"
    # The steps of labelled exchanges.
    OPEN = "open"  # a first turn, for the next request to follow up
    WARM = "warm"
    REWARM = "rewarm"  # the same between a trial's two reads, as the first may evict it
    REPLAY = "replay"  # the warmed prompt again
    PREFIX = "prefix"  # its start, with another ending
    FRESH = "fresh"  # a prompt like it that nobody has sent
    CUT = "cut"  # its start, cut at a chosen word
    ABORT = "abort"
    FOLLOW = "follow"
    CALM = "calm"  # a plain request, to compare with one that went wrong


class Label(Struct, frozen=True):
    """Which trial an exchange belongs to. The sweep's exchanges have none."""

    probe: str
    case: str
    trial: int


class Sighting(Struct, frozen=True):
    marker: str
    fragment: str  # the longest part of it that the reply held
    account: str  # who planted it
    role: str
    given: bool  # whether this request's own prompt held it


class Exchange(_Record, frozen=True, kw_only=True):
    id: int
    route: Route
    account: str
    step: Step
    ending: Ending
    estimated_tokens: Count
    least_tokens: Count = 0  # a count under this is of a truncated prompt
    aim: Count = 0  # the length that the sweep was trying; repeats share it
    status: int | None = None
    error: str = ""
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cached_tokens: Count | None = None
    seconds: Seconds = 0.0
    first_token_seconds: Seconds | None = None
    attempts: Count = 1
    # Earlier attempts that may have run. They may have warmed a cache, so after one neither the
    # cached count nor the time says anything about who else had sent the prompt.
    lost_attempts: Count = 0
    cut_in_prefill: bool = False  # we left before the first token
    ran_out: bool = False  # the reply stopped at max_tokens
    sightings: tuple[Sighting, ...] = ()
    comparisons: Count = 0
    continues_filler: bool = False
    label: Label | None = None
    server_seconds: Seconds | None = None
    # Keyed with a secret that is never stored: they show only which replies were the same.
    text_digests: tuple[str, ...] = ()  # of ever longer starts of the reply
    reply_digest: str | None = None  # of all of it
    id_digest: str | None = None
    text: str | None = None  # only with --keep-replies

    @property
    def ok(self) -> bool:
        return self.ending is Ending.OK

    @property
    def turned_down(self) -> bool:
        """The endpoint said no to this request, as against failing on it."""
        return self.ending in (Ending.REFUSED, Ending.DENIED, Ending.ABSENT)

    @property
    def over_rate_limit(self) -> bool:
        """The request alone is more than its account may send in a minute."""
        return self.ending is Ending.REFUSED and self.status == 429

    @property
    def foreign(self) -> tuple[Sighting, ...]:
        """Markers in the reply that its prompt did not hold."""
        return tuple(sighting for sighting in self.sightings if not sighting.given)

    @property
    def crossings(self) -> tuple[Sighting, ...]:
        """Other accounts' markers in the reply."""
        return tuple(sighting for sighting in self.foreign if sighting.account != self.account)

    @property
    def sent_tokens(self) -> int:
        return self.estimated_tokens if self.prompt_tokens is None else self.prompt_tokens

    @property
    def counted_short(self) -> bool:
        return self.sent_tokens < self.least_tokens

    @property
    def problem(self) -> str:
        """What went wrong, in words."""
        said = self.error or self.ending
        return f"HTTP {self.status}: {said}" if self.status not in (None, 200) else said

    def recalls(self, role: str) -> bool:
        return self.ok and any(s.given and s.role == role for s in self.sightings)


class Done(_Record, frozen=True, kw_only=True):
    """A probe sent all that it meant to. Without this record it cannot pass."""

    probe: str
    route: Route


class Load(_Record, frozen=True, kw_only=True):
    """The concurrent requests that follow are sent so many at a time, to find this rate."""

    route: Route
    in_flight: Count
    rate: Annotated[float, Meta(gt=0, le=1)]


class Omitted(_Record, frozen=True, kw_only=True):
    """Something that a probe chose not to try."""

    probe: str
    route: Route
    what: str


class Stopped(_Record, frozen=True, kw_only=True):
    reason: str


Record = Header | Served | Unserved | Exchange | Done | Load | Omitted | Stopped
