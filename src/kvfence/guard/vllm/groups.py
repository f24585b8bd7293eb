"""vLLM's cache groups. Each has a block table for each request, and all draw on one pool."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from kvfence.guard.patching import require
from kvfence.guard.vllm import releases


class Kind(StrEnum):
    MHA = "mha"
    MLA = "mla"
    WINDOW = "window"  # its oldest blocks leave in mid-request, and null blocks take their places
    STATE = "state"  # recurrent: one block stands for all the tokens so far, and changes each step


# By exact name, as a subclass may keep its blocks in another way.
KINDS = {
    "FullAttentionSpec": Kind.MHA,
    "MLAAttentionSpec": Kind.MLA,
    "SlidingWindowSpec": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.WINDOW,
    "MambaSpec": Kind.STATE,
}


@dataclass(frozen=True)
class Group:
    """A block's place is its index in a request's table."""

    index: int
    kind: Kind
    block_size: int
    manager: Any

    @property
    def keeps_all(self) -> bool:
        return self.kind in (Kind.MHA, Kind.MLA)

    def table(self, request_id: str) -> list[Any]:
        blocks: list[Any] = self.manager.req_to_blocks.get(request_id, [])
        return blocks

    def ids(self, request_id: str, places: range | None = None) -> list[int]:
        """The request's blocks, or those at these places, less the null ones."""
        table = self.table(request_id)
        blocks = table if places is None else table[places.start : places.stop]
        return [block.block_id for block in blocks if not block.is_null]

    def first_needed(self, tokens: int) -> int:
        """The first place that a request still reads once this many tokens are computed."""
        return max(0, int(self.manager.get_num_skipped_tokens(tokens))) // self.block_size

    def end(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def sent(self, tokens: int) -> range:
        """The places that a transfer of this many tokens fills, if none is cached."""
        first, end = self.first_needed(tokens), self.end(tokens)
        if self.kind is Kind.WINDOW and (window := releases.sliding_window(self.manager)):
            first = max(first, end - self.end(window) - 1)  # a draft may keep more than is sent
        return range(first, end)


def groups_of(scheduler: Any) -> list[Group]:
    groups = []
    for index, manager in enumerate(scheduler.kv_cache_manager.coordinator.single_type_managers):
        require(manager, "req_to_blocks")
        require(manager, "get_num_skipped_tokens", "num_computed_tokens")
        kind = KINDS[releases.spec_name(scheduler.kv_cache_config.kv_cache_groups[index])]
        groups.append(Group(index, kind, manager.block_size, manager))
    return groups
