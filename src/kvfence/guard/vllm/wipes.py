"""Which blocks to wipe: a free one at once, and a cached one when it leaves the cache."""

from collections.abc import Iterable
from typing import Any


class Wipes:
    def __init__(self) -> None:
        self._written: set[int] = set()
        self.due: set[int] = set()
        self.copying: set[int] = set()  # the next step uses these, though they may be free

    def allocated(self, blocks: list[int]) -> None:
        self.due |= self._written.intersection(blocks)
        self._written.update(blocks)

    def released(self, blocks: Iterable[Any]) -> None:
        unused = {each.block_id for each in blocks if each.ref_cnt == 0 and not each.block_hash}
        self.due |= unused & self._written
        self._written -= unused

    def take(self) -> list[int]:
        due = sorted(self.due - self.copying)
        self.due, self.copying = self.due & self.copying, set()
        return due
