"""The simulator's settings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeVar

from kvfence.sim.faults import Fault
from kvfence.sim.request import Route

MAX_TOKENS = 1 << 26  # pools are allocated up front, at four bytes a token
_SIZES = ("context_length", "prefill_pool", "decode_pool", "page_size")

# The wrong things that prefill can do with a prompt over its pool.
OVERFLOW_FAULTS = frozenset({Fault.STALE_PAGES, Fault.HANG, Fault.TRUNCATE})

_Name = TypeVar("_Name", bound=StrEnum)


def parse_names(kind: type[_Name], names: Iterable[str]) -> frozenset[_Name]:
    """Turn names into members of `kind`, or raise a ValueError that lists the choices."""
    known = {member.value: member for member in kind}
    try:
        return frozenset(known[name] for name in names)
    except KeyError as error:
        raise ValueError(
            f"unknown {kind.__name__.lower()} {error}: choose from {', '.join(known)}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class SimConfig:
    """A simulator's settings, with sizes in tokens. One that makes no sense raises ValueError."""

    seed: int = 0
    faults: frozenset[Fault] = frozenset()
    guard: bool = False  # a sound decode and router, whatever the faults
    context_length: int = 2048
    prefill_pool: int | None = None
    decode_pool: int | None = None
    page_size: int = 16
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # API key -> account
    organisations: Mapping[str, str] = field(default_factory=dict)  # account -> organisation
    routes: frozenset[Route] = frozenset(Route)
    salt_dropped_on: frozenset[Route] = frozenset({Route.CHAT})
    advertise_context: bool = True
    tokenize: bool = True
    server_info: bool = True
    report_cached_tokens: bool = True
    prefill_seconds_per_token: float = 5e-6
    decode_seconds_per_token: float | None = None
    attention_window: int | None = None
    forget_above: int | None = None
    smallest_prefix: int = 0
    whole_prompt_only: bool = False
    server_time_header: bool = False
    multimodal: bool = False
    restamp_replies: bool = False
    store_only_greedy: bool = False
    tier_delay: float = 2.0
    error_rate: float = 0.0
    close_after_stream: bool = False
    reasoning_tokens: int = 0
    own_models: bool = False
    tokens_per_minute: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "faults", parse_names(Fault, self.faults))
        object.__setattr__(self, "salt_dropped_on", parse_names(Route, self.salt_dropped_on))
        object.__setattr__(self, "routes", parse_names(Route, self.routes))
        self._check_numbers()
        self._check_faults()
        self._check_service()
        if not all(key and key == key.strip() for key in self.keys):
            raise ValueError("an API key must not be empty, or begin or end with white space")
        if not all(self.organisations.values()):
            raise ValueError("an organisation's name must not be empty")

    @property
    def prefill_capacity(self) -> int:
        if self.prefill_pool is not None:
            return self.prefill_pool
        if self.faults & OVERFLOW_FAULTS:
            return max(1, self.context_length // 4)
        return 2 * self.context_length

    @property
    def decode_capacity(self) -> int:
        if self.decode_pool is not None:
            return self.decode_pool
        return self.context_length + 4 * self.page_size

    @property
    def admission_limit(self) -> int:
        """The longest prompt that decode admits."""
        # With one of these faults, only a guard tells decode the size of prefill's pool.
        if self.faults & OVERFLOW_FAULTS and not self.guard:
            return self.context_length
        return self.prefill_capacity

    @property
    def longest_prompt(self) -> int:
        """The true limit: what prefill holds, and leaves room for one token of reply."""
        return min(self.prefill_capacity, self.context_length - 1, self.decode_capacity - 1)

    @property
    def decode_step_seconds(self) -> float:
        if self.decode_seconds_per_token is not None:
            return self.decode_seconds_per_token
        if Fault.ABORT_RESIDUE in self.faults:
            return 0.02  # a client needs time to leave in the middle of a reply
        # A late write does harm only if it lands while its victim is decoding.
        return 0.002 if Fault.LATE_WRITE in self.faults else 0.0

    def _check_service(self) -> None:
        if not 0 <= self.error_rate <= 1:
            raise ValueError(f"error_rate must be from 0 to 1, not {self.error_rate!r}")
        if self.reasoning_tokens < 0:
            raise ValueError(f"reasoning_tokens must not be negative, not {self.reasoning_tokens}")
        if self.tokens_per_minute is not None and self.tokens_per_minute < 1:
            raise ValueError(f"tokens_per_minute must be 1 or more, not {self.tokens_per_minute}")
        if self.own_models and not self.keys:
            raise ValueError("own_models needs accounts: give their keys")

    def _check_numbers(self) -> None:
        for name in (*_SIZES, "attention_window", "forget_above", "smallest_prefix"):
            size, least = getattr(self, name), 0 if name == "smallest_prefix" else 1
            if size is None and least:
                continue
            if not (isinstance(size, int) and least <= size <= MAX_TOKENS):
                allowed = f"from {least} to {MAX_TOKENS:,} tokens"
                raise ValueError(f"{name} must be {allowed}, not {size!r}")
        for name in ("prefill_seconds_per_token", "decode_seconds_per_token", "tier_delay"):
            seconds = getattr(self, name)
            if seconds is not None and not 0 <= seconds < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {seconds!r}")

    def _check_faults(self) -> None:
        overflow = sorted(self.faults & OVERFLOW_FAULTS)
        if len(overflow) > 1:
            raise ValueError(
                f"{' and '.join(overflow)} each decide what happens to a prompt over the "
                "prefill pool: choose one"
            )
