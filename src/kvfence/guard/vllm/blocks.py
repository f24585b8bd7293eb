"""vLLM's block pool and block tables, put to `PageTags` on the scheduler's host."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from kvfence.guard import selftest
from kvfence.guard.patching import require
from kvfence.guard.readback import Readback
from kvfence.guard.tags import PageTags
from kvfence.guard.vllm.sharing import public_blocks

_HOST = torch.device("cpu")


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
        selftest.check_tags(_HOST)
        self._tags, self._readback = PageTags(len(self.pool.blocks), _HOST), Readback()
        self._allocated: list[int] = []
        self._grown: dict[str, int] = {}
        self.unchecked = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._tags

    def table(self, request_id: str) -> list[int]:
        return [block.block_id for block in self._tables.get(request_id, ())]

    def allocated(self, blocks: list[int]) -> None:
        self._allocated += blocks
        self.unchecked = True

    def freed(self, blocks: list[int]) -> None:
        self._settle()
        self._tags.freed(_tensor(blocks), still_cached=True)
        self.unchecked = True

    def expect(self, request: Any, shared: int) -> None:
        """Record the blocks that the request's table has gained."""
        request_id = request.request_id
        if request_id in self._grown:
            self._settle()
        known = self._tags.length(request_id)
        gained = [block.block_id for block in self._tables[request_id][known:]]
        public = max(0, public_blocks(request) - known)
        self.unchecked = True
        if known and len(gained) == 1 and not public:
            self._grown[request_id] = gained[0]
        elif gained:
            self._settle()
            self._tags.expect(request_id, request.cache_salt or "", _tensor(gained), shared, public)

    def forget(self, request_id: str) -> None:
        self._settle()
        self._tags.forget(request_id)

    def stale(self) -> list[str]:
        found: list[Any] = []
        self._settle()
        self._tags.check(self._readback, found.append)
        self._readback.flush()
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

    def _settle(self) -> None:
        if self._allocated:
            self._tags.allocated(_tensor(self._allocated))
            self._allocated = []
        if self._grown:
            self._tags.expect_each(list(self._grown), _tensor(list(self._grown.values())))
            self._grown = {}


def _tensor(blocks: list[int]) -> torch.Tensor:
    return torch.tensor(blocks, dtype=torch.int64, device=_HOST)
