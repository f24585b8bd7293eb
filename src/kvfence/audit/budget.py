"""What an audit may spend, and how its probes share that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

# A request that is let through may be sent this often before it counts as failed.
_ATTEMPTS = 8


@dataclass(frozen=True)
class Usage:
    """An amount of each thing that a run spends. Tokens are those of prompts and replies."""

    requests: float = 0
    tokens: float = 0
    seconds: float = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests, self.tokens + other.tokens, self.seconds + other.seconds
        )

    def __mul__(self, factor: float) -> "Usage":
        return Usage(self.requests * factor, self.tokens * factor, self.seconds * factor)


def _share(left: float, own: float, later: float) -> float:
    if left >= own + later:
        # Noise and a balancer cost each probe in proportion to its plan.
        return own + (left - own - later) * (own / (own + later) if own > later else 0.5)
    # Too little for all: halving what is left lets some probes finish, and each one begin.
    return max(left - later, min(own, left / 2))


class Budget:
    """A run's ceiling, and the part of it that the probe in progress may reach."""

    def __init__(self, ceiling: Usage) -> None:
        self.ceiling = ceiling
        self._share: Usage | None = None

    @contextmanager
    def share(self, spent: Usage, own: Usage, later: Usage) -> Iterator[None]:
        """Hold a probe that plans to spend `own`, so that the `later` ones can still run."""
        if later.requests:
            left = self.ceiling + spent * -1
            self._share = spent + Usage(*map(_share, *map(astuple, (left, own, later))))
        try:
            yield
        finally:
            self._share = None

    def over_ceiling(self, spent: Usage, pending: Usage) -> str | None:
        """The limit that the `pending` requests could pass, in words."""
        return self._over(self.ceiling, spent + Usage(pending.requests * _ATTEMPTS, pending.tokens))

    def over_share(self, spent: Usage, pending: Usage) -> str | None:
        return self._over(self._share, spent + pending) if self._share else None

    def _over(self, limit: Usage, usage: Usage) -> str | None:
        if usage.tokens > limit.tokens:
            return f"{self.ceiling.tokens:,.0f} tokens"
        if usage.requests > limit.requests:
            return f"{self.ceiling.requests:,.0f} requests"
        if usage.seconds > limit.seconds:
            return f"{self.ceiling.seconds / 60:,.0f} minutes"
        return None
