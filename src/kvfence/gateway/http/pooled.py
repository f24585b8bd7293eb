"""A pool's open connections, and the scope that each idle one is kept for.

HTTP/1.1 matches replies to requests only by their order, so a surplus reply that comes late cannot
be told from the next request's own. A connection therefore serves one scope for all its life.
"""

import math
import time
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

MOST_IDLE = 1024
_AT_ONCE_SECONDS = 0.25


class _Connection(Protocol):
    scope: Hashable

    def evict(self) -> None: ...


C = TypeVar("C", bound=_Connection)


class Connections(Generic[C]):
    def __init__(self, on_all_lost: Callable[[bool], None]) -> None:
        """`on_all_lost` is told whether the upstream cut several at once."""
        self.open: set[C] = set()
        self.idle: dict[C, None] = {}  # the latest to be used comes last
        self.by_scope: dict[Hashable, dict[C, None]] = {}
        self.retired = False
        self._on_all_lost = on_all_lost
        self._cut_at = -math.inf

    def put(self, connection: C) -> None:
        self.idle[connection] = None
        self.by_scope.setdefault(connection.scope, {})[connection] = None
        if len(self.idle) > MOST_IDLE:
            next(iter(self.idle)).evict()

    def take(self, scope: Hashable) -> C | None:
        if (own := self.by_scope.get(scope)) is None:
            return None
        connection, _ = own.popitem()
        del self.idle[connection]
        if not own:
            del self.by_scope[scope]
        return connection

    def forget(self, connection: C) -> None:
        self.open.discard(connection)
        if connection in self.idle:
            own = self.by_scope[connection.scope]
            del self.idle[connection], own[connection]
            if not own:
                del self.by_scope[connection.scope]

    def lost(self, connection: C, *, cut: bool) -> None:
        """The upstream closed `connection`. `cut`: sooner than a keep-alive timeout explains."""
        if connection not in self.open:  # it was we who closed it
            return
        self.forget(connection)
        now = time.monotonic()
        several = now - self._cut_at < _AT_ONCE_SECONDS
        if cut:
            self._cut_at = now
        if not (self.open or self.retired):
            self._on_all_lost(several)
