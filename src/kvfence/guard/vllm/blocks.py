"""vLLM's block pool and block tables, put to `PageTags` on the scheduler's host."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvfence.guard import selftest
from kvfence.guard.patching import require
from kvfence.guard.tags import Ids, PageTags, Rows, scope_number
from kvfence.guard.vllm.sharing import public_blocks


class Blocks:
    """A decode step's allocations are gathered, and reach the tags in one call."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.pool = scheduler.kv_cache_manager.block_pool
        (manager,) = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._tables: dict[str, list[Any]] = require(manager, "req_to_blocks")
        require(self.pool, "touch", "blocks")
        require(self.pool, "evict_blocks", "block_ids")
        require(scheduler, "deferred_frees")
        selftest.check_tags()
        self._rows, self._lengths = Rows(), Counter[str]()
        self._stale: set[Any] = set()
        self._tags = PageTags(len(self.pool.blocks), self._found)
        self._allocated: list[int] = []
        self._grown: dict[str, int] = {}
        self.unchecked = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._rows

    def table(self, request_id: str) -> list[int]:
        return [block.block_id for block in self._tables.get(request_id, ())]

    def allocated(self, blocks: list[int]) -> None:
        self._allocated += blocks
        self.unchecked = True

    def freed(self, blocks: list[int]) -> None:
        self._settle()
        self._tags.freed(_ids(blocks), still_cached=True)
        self.unchecked = True

    def expect(self, request: Any, shared: int) -> None:
        """Record the blocks that the request's table has gained."""
        request_id = request.request_id
        if request_id in self._grown:
            self._settle()
        known = self._lengths[request_id]
        gained = [block.block_id for block in self._tables[request_id][known:]]
        public = max(0, public_blocks(request) - known)
        self._lengths[request_id] += len(gained)
        self.unchecked = True
        if known and len(gained) == 1 and not public:
            self._grown[request_id] = gained[0]
        elif gained:
            self._settle()
            if not known:
                self._tags.open(self._rows.take(request_id), scope_number(request.cache_salt or ""))
            self._tags.expect(self._rows[request_id], known, _ids(gained), shared, public)

    def forget(self, request_id: str) -> None:
        self._settle()
        self._lengths.pop(request_id, None)
        self._stale.discard(request_id)
        if request_id in self._rows:
            self._tags.forget(self._rows.give_back(request_id))

    def stale(self) -> list[str]:
        self._settle()
        found, self._stale = sorted(self._stale), set()
        self.unchecked = False
        return found

    def holders(self, blocks: Iterable[int]) -> list[str]:
        wanted = set(blocks)
        return [each for each in self._tables if not wanted.isdisjoint(self.table(each))]

    def restore_references(self, request_id: str) -> None:
        """Take back what a wrong free took, or ending the request would free its blocks again."""
        deferred = (blocks for _, blocks in self._scheduler.deferred_frees)
        due = Counter(b.block_id for table in (*self._tables.values(), *deferred) for b in table)
        for block in self._tables.get(request_id, ()):
            for _ in range(due[block.block_id] - block.ref_cnt):
                self.pool.touch([block])

    def _found(self, row: int) -> None:
        self._stale.update(each for each, own in self._rows.items() if own == row)

    def _settle(self) -> None:
        if self._allocated:
            self._tags.allocated(_ids(self._allocated))
            self._allocated = []
        if self._grown:
            rows = _ids([self._rows[each] for each in self._grown])
            places = _ids([self._lengths[each] - 1 for each in self._grown])
            self._tags.expect_each(rows, places, _ids(list(self._grown.values())))
            self._grown = {}


def _ids(numbers: list[int]) -> Ids:
    return np.array(numbers, np.int64)
