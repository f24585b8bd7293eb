"""What callers leave with the server to use later: images, and responses' conversations."""

from collections import OrderedDict
from typing import Generic, TypeVar

from kvfence.sim.request import CacheScope

CAPACITY = 1024

_Value = TypeVar("_Value")


class Store(Generic[_Value]):
    """Values by name, within a scope unless `shared`. The oldest goes first."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._values: OrderedDict[tuple[CacheScope, str], _Value] = OrderedDict()

    def put(self, scope: CacheScope, name: str, value: _Value) -> None:
        key = self._key(scope, name)
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > CAPACITY:
            self._values.popitem(last=False)

    def get(self, scope: CacheScope, name: str) -> _Value | None:
        return self._values.get(self._key(scope, name))

    def _key(self, scope: CacheScope, name: str) -> tuple[CacheScope, str]:
        return CacheScope() if self._shared else scope, name
