"""What the user asked of an audit."""

from dataclasses import dataclass
from pathlib import Path

from kvfence.audit.coverage import IN_FLIGHT, MAX_IN_FLIGHT, MIXUP_RATES, WORKERS
from kvfence.audit.length_schedule import MAX_CONTEXT, MIN_CONTEXT
from kvfence.audit.records import DEFAULT_ALPHA
from kvfence.errors import InputError
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from kvfence.wire.proxy import Proxy


@dataclass(frozen=True)
class AuditOptions:
    endpoint: Endpoint
    accounts: tuple[Account, ...]
    model: str | None = None
    proxy: Proxy | None = None
    provider: str | None = None  # a preset's name; None: recognise it
    probes: tuple[str, ...] = ()  # empty: all
    routes: tuple[Route, ...] = ()  # empty: those that answer
    context_length: int | None = None
    pool_tokens: int | None = None
    timeout: float | None = None
    budget: int | None = None
    alpha: float = DEFAULT_ALPHA
    races: int = 12
    workers: int = WORKERS
    in_flight: int | None = None  # None here and in the next: by `disruptive`
    mixup_rate: float | None = None
    timing_pairs: int = 250  # each route's reserve, for comparisons that noise leaves undecided
    cache_delay: float = 5.0
    salted: bool = False
    disruptive: bool = False
    stream: bool = True
    keep_replies: bool = False
    history: Path | None = None
    seed: int | None = None  # for tests: markers that repeat between runs can match stale pages

    @property
    def load(self) -> tuple[float, int]:
        """The rate of mixed-up replies to find, and the requests to keep in flight."""
        deep = self.disruptive
        return self.mixup_rate or MIXUP_RATES[deep], self.in_flight or IN_FLIGHT[deep]

    def __post_init__(self) -> None:
        for flag, value, least, most in (
            ("--context-length", self.context_length, MIN_CONTEXT, MAX_CONTEXT),
            ("--pool-tokens", self.pool_tokens, 1, 4 * MAX_CONTEXT),
            ("--timeout", self.timeout, 0.001, 86_400),
            ("--budget", self.budget, 1, 10**15),
            ("--cache-delay", self.cache_delay, 0.001, 3600),
            ("--alpha", self.alpha, 1e-30, 0.1),
            ("--timing-pairs", self.timing_pairs, 0, 100_000),
            ("--races", self.races, 1, 10_000),
            ("--workers", self.workers, 1, 1024),
            ("--in-flight", self.in_flight, 2, MAX_IN_FLIGHT),
            ("--mixup-rate", self.mixup_rate, 0.0001, 1),
        ):
            if value is not None and not least <= value <= most:
                raise InputError(f"{flag} must be from {least:,} to {most:,}, not {value}")
