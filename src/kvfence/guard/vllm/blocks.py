"""vLLM's block pool and block tables, put to `PageTags` on the scheduler's host."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from kvfence.guard import selftest
from kvfence.guard.patching import require
from kvfence.guard.tags import FRESH, Ids, PageTags, Rows, scope_number
from kvfence.guard.vllm.groups import Group, Kind
from kvfence.guard.vllm.sharing import public_blocks


@dataclass
class _Row:
    """What the tags know of one request's table in one group."""

    group: Group
    number: int
    length: int = 0
    left: int = 0  # the blocks before this place have left the window
    states: dict[int, int] = field(default_factory=dict)  # the place of each block of state


class Blocks:
    """A decode step's allocations are gathered, and reach the tags in one call."""

    def __init__(self, scheduler: Any, groups: list[Group]) -> None:
        self._scheduler, self._groups = scheduler, groups
        self.pool = scheduler.kv_cache_manager.block_pool
        require(self.pool, "touch", "blocks")
        require(self.pool, "evict_blocks", "block_ids")
        require(scheduler, "deferred_frees")
        selftest.check_tags()
        self._numbers, self._rows = Rows(), dict[str, list[_Row]]()
        self._stale: set[str] = set()
        self._tags = PageTags(len(self.pool.blocks), self._found)
        self._allocated: list[int] = []
        self._grown: dict[int, tuple[int, int]] = {}  # by row: a place, and its new block
        self.unchecked = False

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._rows

    def table(self, request_id: str) -> list[int]:
        """The request's blocks in all groups."""
        return [block for group in self._groups for block in group.ids(request_id)]

    def allocated(self, blocks: list[int]) -> None:
        self._allocated += blocks
        self.unchecked = True

    def freed(self, blocks: list[int]) -> None:
        self._settle()
        self._tags.freed(_ids(blocks), still_cached=True)
        self.unchecked = True

    def expect(self, request: Any, cached_tokens: int) -> None:
        """Record the blocks that the request's tables have gained."""
        request_id = request.request_id
        public_tokens = public_blocks(request) * self._scheduler.block_size
        self.unchecked = True
        for row in self._rows.get(request_id) or self._open(request):
            known, size = row.length, row.group.block_size
            if not (gained := row.group.table(request_id)[known:]):
                continue
            row.length += len(gained)
            shared, public = cached_tokens // size, public_tokens // size
            if row.group.kind is Kind.STATE:
                self._expect_states(row, row.group.table(request_id), known, shared, public)
            elif known >= max(1, public) and len(gained) == 1 and row.number not in self._grown:
                self._grown[row.number] = known, gained[0].block_id
            else:
                self._expect_runs(row, gained, known, shared, public)

    def advance(self, request: Any) -> list[int]:
        """Let go of the blocks that the request will not read again, and return them.

        They follow from the request's own count, so one that vLLM frees too early is stale.
        """
        tokens, gone = request.num_computed_tokens - request.num_in_flight_tokens, []
        for row in self._rows.get(request.request_id, ()):
            if (first := min(row.group.first_needed(tokens), row.length)) > row.left:
                places, row.left = range(row.left, first), first
                self._drop(row, list(places))
                gone += row.group.ids(request.request_id, places)
                row.states = {block: at for block, at in row.states.items() if at >= first}
        return gone

    def copied(self, sources: list[int], targets: list[int]) -> None:
        """After a hit on part of a block. A target that no request has is for the cache."""
        self._settle()
        origins, copies, labels = _ids(sources), _ids(targets), self._tags.labels
        spare = labels[copies] == FRESH
        self._tags.allocated(copies[spare], labels[origins[spare]])
        self._tags.copied(origins, copies)
        self.unchecked = True

    def checkpointed(self, request: Any, group: int, block_id: int) -> None:
        """The request's step writes a state for the cache, into a block that is in no table."""
        self._settle()
        ids, tokens = _ids([block_id]), self.pool.blocks[block_id].block_hash_num_tokens
        self._tags.allocated(ids, _scope(request, group))
        if tokens and tokens <= public_blocks(request) * self._scheduler.block_size:
            self._tags.publish(ids)
        self.unchecked = True

    def forget(self, request_id: str) -> None:
        self._settle()
        self._stale.discard(request_id)
        for row in self._rows.pop(request_id, ()):
            self._tags.forget(self._numbers.give_back((request_id, row.group.index)))

    def stale(self) -> list[str]:
        self._settle()
        found, self._stale = sorted(self._stale), set()
        self.unchecked = False
        return found

    def holders(self, blocks: Iterable[int]) -> list[str]:
        wanted, requests = set(blocks), self._groups[0].manager.req_to_blocks
        return [each for each in requests if not wanted.isdisjoint(self.table(each))]

    def restore_references(self, request_id: str) -> None:
        """Take back what a wrong free took, or ending the request would free its blocks again."""
        tables = [table for group in self._groups for table in group.manager.req_to_blocks.values()]
        tables += [blocks for _, blocks in self._scheduler.deferred_frees]
        due = Counter(block.block_id for table in tables for block in table)
        for block in map(self.pool.blocks.__getitem__, self.table(request_id)):
            for _ in range(due[block.block_id] - block.ref_cnt):
                self.pool.touch([block])

    def _open(self, request: Any) -> list[_Row]:
        rows = self._rows[request.request_id] = []
        for group in self._groups:
            rows.append(_Row(group, self._numbers.take((request.request_id, group.index))))
            self._tags.open(rows[-1].number, _scope(request, group.index))
        return rows

    def _expect_runs(
        self, row: _Row, gained: list[Any], place: int, shared: int, public: int
    ) -> None:
        self._settle()
        for is_null, run in groupby(gained, lambda block: block.is_null):
            ids = _ids([block.block_id for block in run])
            if not is_null:
                self._tags.expect(
                    row.number, place, ids, max(0, shared - place), max(0, public - place)
                )
            place += len(ids)

    def _expect_states(
        self, row: _Row, table: list[Any], known: int, shared: int, public: int
    ) -> None:
        """A state's label has no place, since a checkpoint can be cached for another one."""
        self._settle()
        for place, block in enumerate(table[known:], known):
            if block.is_null:
                continue
            ids, cached_for = _ids([block.block_id]), place
            if (old := row.states.get(block.block_id)) is not None and table[old].is_null:
                self._drop(row, [old])  # speculation's scratch block moves to the table's end
                self._tags.allocated(ids)
            if place >= shared and block.block_hash is not None:
                cached_for = (block.block_hash_num_tokens - 1) // row.group.block_size
            row.states[block.block_id] = place
            self._tags.expect(
                row.number, place, ids, int(place < shared), int(cached_for < public), ordered=False
            )

    def _drop(self, row: _Row, places: list[int]) -> None:
        self._settle()
        self._tags.drop_each(row.number, _ids(places))

    def _found(self, number: int) -> None:
        for request_id, rows in self._rows.items():
            if any(row.number == number for row in rows):
                self._stale.add(request_id)

    def _settle(self) -> None:
        if self._allocated:
            self._tags.allocated(_ids(self._allocated))
            self._allocated = []
        if self._grown:
            places, blocks = np.array(list(self._grown.values()), np.int64).T
            self._tags.expect_each(_ids(list(self._grown)), places, blocks)
            self._grown = {}


def _scope(request: Any, group: int) -> int:
    return scope_number(f"{group} {request.cache_salt or ''}")


def _ids(numbers: list[int]) -> Ids:
    return np.array(numbers, np.int64)
