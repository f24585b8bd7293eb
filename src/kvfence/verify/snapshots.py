"""Lets a search treat mutable objects as values, and call each method once for each state."""

from collections.abc import Hashable
from copy import deepcopy
from enum import Enum
from operator import attrgetter
from typing import Any


class Snapshots:
    """Numbers objects by value. Equality looks at every attribute, so none can hide."""

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[Hashable, int] = {}
        self._calls: dict[Hashable, tuple[int, Any]] = {}

    def __getitem__(self, number: int) -> Any:
        """The object itself, only to be read."""
        return self._objects[number]

    def add(self, value: Any) -> int:
        number = self._numbers.setdefault(_frozen(value), len(self._objects))
        if number == len(self._objects):
            self._objects.append(value)
        return number

    def call(self, number: int, method: str, *arguments: Hashable) -> tuple[int, Any]:
        """Call a method of a copy, and return the copy's number and the result."""
        key = (number, method, arguments)
        if (known := self._calls.get(key)) is None:
            copy = deepcopy(self._objects[number])
            result = attrgetter(method)(copy)(*arguments)
            known = self._calls[key] = self.add(copy), result
        return known


class InPlace:
    """The same calls with no copies, for a run that never goes back to an earlier state."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def __getitem__(self, number: int) -> Any:
        return self._objects[number]

    def add(self, value: Any) -> int:
        self._objects.append(value)
        return len(self._objects) - 1

    def call(self, number: int, method: str, *arguments: Hashable) -> tuple[int, Any]:
        return number, attrgetter(method)(self._objects[number])(*arguments)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if hasattr(value, "__dict__") and not isinstance(value, Enum):
        return type(value).__qualname__, _frozen(vars(value))
    hashable: Hashable = value
    return hashable
