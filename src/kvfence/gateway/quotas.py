"""What each tenant has in flight, how often it calls, and how often it has hung up."""

from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits

_MINUTE = 60.0


class Quotas:
    def __init__(self) -> None:
        self.active: dict[str, int] = {}
        self._bytes: dict[str, int] = {}
        # When each tenant's aborts will have worn off, at its allowed rate.
        self._clear_at: dict[str, float] = {}
        # Each tenant's token bucket: the requests that it has used up, and when that was.
        self._used: dict[str, tuple[float, float]] = {}
        self._sweep_at = 0.0

    def count_request(self, tenant: str, per_minute: int, now: float) -> None:
        """A minute's requests may come at once. One that is refused costs nothing."""
        if now > self._sweep_at:
            self._used = {name: u for name, u in self._used.items() if now - u[1] < _MINUTE}
            self._sweep_at = now + _MINUTE
        used, then = self._used.get(tenant, (0.0, now))
        # A reload may have lowered the limit.
        used = max(0.0, min(used, per_minute) - (now - then) * per_minute / _MINUTE) + 1
        if used > per_minute + 1e-9:
            message = f"You may send {per_minute:,} requests a minute."
            wait = (used - per_minute) * _MINUTE / per_minute
            raise Refusal(429, "rate_limit_exceeded", message, retry_seconds=wait)
        self._used[tenant] = used, now

    def enter(self, tenant: str, size: int, concurrency: int, limits: Limits, now: float) -> None:
        active = self.active.get(tenant, 0)
        if active >= concurrency:
            message = f"You have {concurrency:,} requests in progress, which is the limit."
            raise Refusal(429, "too_many_requests", message)
        held = self._bytes.get(tenant, 0) + size
        if active and held > limits.bytes_in_flight:
            raise _too_many_bytes(limits)
        if (wait := self._clear_at.get(tenant, 0.0) - now - _MINUTE) > 0:
            message = "You have abandoned too many requests. Let them finish, and retry shortly."
            raise Refusal(429, "too_many_aborts", message, retry_seconds=wait)
        self.active[tenant], self._bytes[tenant] = active + 1, held

    def grow(self, tenant: str, limits: Limits, more: int) -> None:
        """Count more bytes of a request that has entered, as they arrive or are unpacked."""
        held = self._bytes[tenant] + more
        if self.active[tenant] > 1 and held > limits.bytes_in_flight:
            raise _too_many_bytes(limits)
        self._bytes[tenant] = held

    def leave(self, tenant: str, size: int) -> None:
        active, held = self.active.pop(tenant) - 1, self._bytes.pop(tenant) - size
        if active:
            self.active[tenant], self._bytes[tenant] = active, held

    def count_abort(self, tenant: str, per_minute: int, now: float) -> None:
        if tenant not in self._clear_at and len(self._clear_at) % 1024 == 1023:
            self._clear_at = {name: at for name, at in self._clear_at.items() if at > now}
        clear_at = max(now, self._clear_at.get(tenant, now)) + _MINUTE / per_minute
        # A dropped network ends all of a tenant's streams at once; that costs a minute at most.
        self._clear_at[tenant] = min(clear_at, now + 2 * _MINUTE)


def _too_many_bytes(limits: Limits) -> Refusal:
    message = f"Your requests in progress may hold {limits.bytes_in_flight:,} bytes in all."
    return Refusal(429, "too_many_bytes", message)
