"""Finds SGLang's pools and their buffers by what they are, and says what is not understood."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sglang
import torch

from kvfence.guard.checks import ON_BYTES, ON_PAGES, Check
from kvfence.guard.digest import Buffer
from kvfence.guard.errors import GuardError

# The hooks know how these hand pages out. A subclass may do that in other ways.
_PLAIN = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_WINDOWED, _SLOTS = "SWATokenToKVPoolAllocator", "MambaSlotAllocator"
# A pool's methods that list buffers with an item for each page. Any other lists something else.
_BY_PAGE = ("get_contiguous_buf_infos", "get_state_buf_infos", "get_kv_scale_buf_infos")


class Kind(StrEnum):
    """The values are the engine's names, in its host tier."""

    MAIN = "kv"
    WINDOW = "swa"
    STATE = "mamba"


@dataclass(frozen=True)
class Pool:
    """An allocator, and the engine's stores of bytes that its pages index."""

    allocator: Any
    stores: list[Any]

    @property
    def pages(self) -> int:
        """With the padding page."""
        return int(self.allocator.size // getattr(self.allocator, "page_size", 1)) + 1

    def buffers(self) -> list[Buffer]:
        """The draft's come last, and a sparse index and scales follow their store's KV."""
        return [each for store in self.stores for each in _buffers(store, self.pages)]


def find(scheduler: Any) -> dict[Kind, Pool]:
    allocator, table = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
    caches = [allocator.get_kvcache(), *_drafts(scheduler)]
    main = [getattr(cache, "full_kv_pool", cache) for cache in caches]
    pools = {Kind.MAIN: Pool(allocator, main)}
    if type(allocator).__name__ == _WINDOWED:
        if getattr(allocator, "swa_req_ring", False) or main[0] is caches[0]:
            raise GuardError(f"{_name(caches[0])} keeps state by request, outside any allocator")
        windows = [cache.swa_kv_pool for cache in caches if hasattr(cache, "swa_kv_pool")]
        pools[Kind.MAIN] = Pool(allocator.full_attn_allocator, main)
        pools[Kind.WINDOW] = Pool(allocator.swa_attn_allocator, windows)
    if getattr(table, "mamba_allocator", None):
        pools[Kind.STATE] = Pool(table.mamba_allocator, [table.mamba_pool])
    for kind, pool in pools.items():
        if _name(pool.allocator) not in ((_SLOTS,) if kind is Kind.STATE else _PLAIN):
            raise GuardError(f"the allocator {_name(pool.allocator)} is not covered")
    return pools


def host_tier(scheduler: Any) -> Any:
    """HiCache's controller, if pages go to the host and come back as a prefix."""
    return scheduler.tree_cache.cache_controller if scheduler.enable_hierarchical_cache else None


def uncovered(scheduler: Any) -> dict[str, str]:
    """Each check that the allocators and pools stop, with why."""
    try:
        _check_release(scheduler)
        pools = find(scheduler)
        _check_modes(scheduler)
    except GuardError as error:
        return dict.fromkeys(ON_PAGES, str(error))
    found: dict[str, str] = {}
    for kind, pool in pools.items():
        try:
            pool.buffers()
        except GuardError as error:
            found |= dict.fromkeys(ON_BYTES if kind is Kind.MAIN else [Check.WIPE], str(error))
        try:
            _check_all_by_page(pool)
        except GuardError as error:
            found |= dict.fromkeys([Check.QUARANTINE, Check.WIPE], str(error))
    if host_tier(scheduler):
        found[Check.WIPE] = "HiCache's copies on the host are not wiped"
    if scheduler.pp_group.world_size > 1:
        found[Check.STRICT] = (
            "a token can leave before a later pipeline stage has checked its pages"
        )
    return found


def _check_all_by_page(pool: Pool) -> None:
    for store in pool.stores:
        if any(_listed(store, name) for name in dir(type(store)) if _lists_other(name)):
            raise GuardError(f"{_name(store)} keeps state by request, outside any allocator")


def _check_release(scheduler: Any) -> None:
    plain = _name(scheduler.token_to_kv_pool_allocator) != _WINDOWED and not (
        scheduler.draft_worker or getattr(scheduler.req_to_token_pool, "mamba_allocator", None)
    )
    if sglang.__version__.startswith("0.") and not plain:
        raise GuardError("speculation, window pools and recurrent state need SGLang 1.0")


def _check_modes(scheduler: Any) -> None:
    table, cache = scheduler.req_to_token_pool, scheduler.tree_cache
    if getattr(table, "enable_mamba_extra_buffer_lazy", False):
        raise GuardError("checkpoints of recurrent state in lazily taken slots are not covered")
    if getattr(table, "mamba_ckpt_pool", None) is not None:
        raise GuardError("quantised checkpoints of recurrent state are not covered")
    if any(
        getattr(scheduler.draft_worker, name, None) for name in ("draft_kv_ring", "has_corrector")
    ):
        raise GuardError("the draft keeps state by request, outside any allocator")
    if not host_tier(scheduler):
        return
    if cache.buffer_pipeline is not None or cache._mamba_host_only_checkpoint():
        raise GuardError("this mode of HiCache copies pages past its controller's queues")
    if scheduler.disaggregation_mode.value == "decode" and not cache.disable:
        raise GuardError("HiCache under a decode node's prefix cache is not covered")


def _drafts(scheduler: Any) -> list[Any]:
    """A fused draft's KV lies in the target's own buffers."""
    runners = scheduler.draft_worker._draft_model_runners() if scheduler.draft_worker else ()
    caches = [each.token_to_kv_pool for each in runners if not each.runner_ids.is_fused_draft]
    return list({id(cache): cache for cache in caches}.values())


def _buffers(store: Any, pages: int) -> list[Buffer]:
    """All of a store's memory that grows with the pool has to be in them."""
    listed = [each for name in _BY_PAGE for each in _listed(store, name) if each[1] and each[2]]
    if not listed or any(length // item < pages for _, length, item in listed):
        raise GuardError(f"{_name(store)} is not stored page by page")
    for tensor in _tensors(vars(store).values()):
        start, memory = tensor.data_ptr(), tensor.untyped_storage()
        first, end = memory.data_ptr(), memory.data_ptr() + memory.nbytes()
        # Such a length could also make the next buffer in memory look listed.
        if any(first <= address < end < address + length for address, length, _ in listed):
            raise GuardError(f"{_name(store)} lists more bytes than its buffers have")
        known = any(address <= start < address + length for address, length, _ in listed)
        if not known and tensor.dim() > 1 and pages <= max(tensor.shape[:2]) and tensor.numel():
            raise GuardError(f"{_name(store)} has buffers that it does not list")
    return [Buffer(address, item, length // item) for address, length, item in listed]


def _listed(store: Any, method: str) -> list[tuple[int, int, int]]:
    """Each buffer's address, bytes and bytes an item."""
    unscaled = "scale" in method and getattr(store, "k_scale_buffer", None) is None
    if unscaled or not hasattr(store, method):
        return []
    try:
        return list(zip(*getattr(store, method)(), strict=True))
    except (AttributeError, AssertionError, NotImplementedError, TypeError):
        raise GuardError(f"{_name(store)} cannot list its buffers") from None


def _lists_other(name: str) -> bool:
    return name.startswith("get_") and name.endswith("_buf_infos") and name not in _BY_PAGE


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _name(thing: Any) -> str:
    return type(thing).__name__
