"""What a hosted service puts before a sound engine: passing errors, quotas and own models."""

from collections import defaultdict, deque
from enum import Enum
from math import ceil
from random import Random

from kvfence.sim.api.base import MODEL_NAME
from kvfence.sim.config import SimConfig
from kvfence.sim.request import RequestError

_STATUSES = (408, 409, 429, 500, 502, 503, 529)
_MINUTE = 60.0


class LateError(Enum):
    """How a request is lost once prefill has run, and so has warmed the cache."""

    MESSAGE = "message"  # HTTP 500, or an error event if a stream has begun
    DISCONNECT = "disconnect"


class Service:
    def __init__(self, config: SimConfig) -> None:
        self._config = config
        self._random = Random(f"{config.seed}:errors")
        self._spent: defaultdict[str, deque[tuple[float, int]]] = defaultdict(deque)

    def model(self, account: str) -> str:
        return f"{MODEL_NAME}-{account}" if self._config.own_models and account else MODEL_NAME

    def check_model(self, model: str | None, account: str) -> None:
        if model not in (None, own := self.model(account)):
            raise RequestError(
                f"That model does not exist: use `{own}`.", status=404, param="model"
            )

    def draw_error(self) -> LateError | None:
        """Fail a request by chance: half of the failures are raised, and half are left to come."""
        if self._random.random() >= self._config.error_rate:
            return None
        if self._random.random() < 0.5:
            raise RequestError("Please try again.", status=self._random.choice(_STATUSES))
        return self._random.choice(list(LateError))

    def charge(self, account: str, tokens: int, now: float) -> None:
        """Count a prompt against its account's last minute, or raise a 429."""
        limit, spent = self._config.tokens_per_minute, self._spent[account]
        if limit is None:
            return
        sizes = f"tokens per min (TPM): Limit {limit}, Requested {tokens}."
        if tokens > limit:
            raise RequestError(f"Request too large on {sizes}", status=429)
        while spent and spent[0][0] <= now - _MINUTE:
            spent.popleft()
        excess, wait = sum(n for _, n in spent) + tokens - limit, 0
        for at, n in spent:
            if excess > 0:
                excess, wait = excess - n, ceil(at + _MINUTE - now)
        if wait:
            raise RequestError(f"Rate limit reached on {sizes}", status=429, retry_after=wait)
        spent.append((now, tokens))
