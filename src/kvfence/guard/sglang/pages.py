"""Stands between SGLang and its allocator: tags pages, wipes them, and keeps held ones back."""

from collections.abc import Callable
from typing import Any

import torch

from kvfence.guard.digest import Pool
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.tags import PageTags


class Pages:
    """`after_forward` orders the device's next work after any forward pass that is under way."""

    def __init__(
        self, monitor: Monitor, allocator: Any, pool: Pool, after_forward: Callable[[], None]
    ) -> None:
        self.size: int = allocator.page_size
        self.count = pool.rows // self.size
        self.tags = PageTags(self.count, pool.device)
        self.held_slots = 0
        self._allocator, self._pool, self._after_forward = allocator, pool, after_forward
        self._wipes = monitor.settings.wipe and monitor.enforcing
        self._held = torch.zeros(self.count, dtype=torch.bool, device=pool.device)
        self._disowned: torch.Tensor | None = None
        self._free_list = require(allocator, "free_pages")
        self._allocated = monitor.hook(self.tags.allocated)
        self._freeing = monitor.hook(self._pass_on)
        self._cleared = monitor.hook(self._take_back)
        around(allocator, "alloc", self._alloc, "need_size")
        around(allocator, "clear", self._clear)
        if hasattr(allocator, "_release_page_ids"):
            around(allocator, "merge_and_sort_free", self._merge)
            around(allocator, "alloc_extend", self._alloc_pages)
            around(allocator, "alloc_decode", self._alloc_pages)
            around(allocator, "_release_page_ids", self._release)
        else:
            around(allocator, "free", self._free, "free_index")

    def of(self, slots: torch.Tensor) -> torch.Tensor:
        """The pages of a run of slots that begins at a page's start."""
        return slots if self.size == 1 else slots[:: self.size] // self.size

    def hold(self, pages: torch.Tensor) -> None:
        """The engine may free them, but the allocator does not get them until `let_go`."""
        self._held.index_fill_(0, pages, True)
        self.held_slots += len(pages) * self.size

    def let_go(self, pages: torch.Tensor) -> None:
        self._held.index_fill_(0, pages, False)
        self.held_slots -= len(pages) * self.size
        self._allocator.free(pages * self.size)

    def disown(self, pages: torch.Tensor) -> None:
        """They are free or another's already, so passing on their next free would double them."""
        if self._disowned is None:
            self._disowned = torch.zeros_like(self._held)
        self._disowned.index_fill_(0, pages, True)

    def _alloc(self, original: Original, need_size: int) -> Any:
        if (slots := original(need_size)) is not None:
            self._allocated(self.of(slots))
        return slots

    def _alloc_pages(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Its result mixes old pages with new ones, which are those that left the free list."""
        self._free_list = self._allocator.free_pages
        slots = original(*args, **kwargs)
        if taken := len(self._free_list) - len(self._allocator.free_pages):
            self._allocated(self._free_list[:taken])
        return slots

    def _merge(self, original: Original) -> None:
        original()
        self._free_list = self._allocator.free_pages

    def _free(self, original: Original, free_index: torch.Tensor) -> None:
        if self._allocator.free_group is None and len(free_index):  # a group comes by again, whole
            self._release(original, free_index)
        else:
            original(free_index)

    def _release(self, original: Original, *pieces: torch.Tensor) -> None:
        original(*(self._freeing(pieces) or pieces))

    def _pass_on(self, pieces: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        pages = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if self._disowned is not None:
            pages = self._once_disowned(pages.long(), self._disowned)
        if self.held_slots:
            pages = pages[~self._held[pages]]
        self._retire(pages)
        return (pages,)

    @staticmethod
    def _once_disowned(pages: torch.Tensor, disowned: torch.Tensor) -> torch.Tensor:
        """Drop one free of each disowned page. Its new owner's may be in the same group."""
        pages, frees = pages.unique(return_counts=True)
        kept = pages[frees > disowned[pages].long()]
        disowned.index_fill_(0, pages, False)
        return kept

    def _clear(self, original: Original) -> None:
        original()
        self._cleared()

    def _take_back(self) -> None:
        """The allocator has been reset, and thinks that every page is free."""
        self._disowned = None
        pages = self._allocator.free_pages
        if self.held_slots:
            pages = self._allocator.free_pages = pages[~self._held[pages]]
        self._retire(pages)

    def _retire(self, pages: torch.Tensor) -> None:
        self.tags.freed(pages)
        if self._wipes:
            self._after_forward()
            offsets = torch.arange(self.size, device=pages.device)
            self._pool.wipe((pages[:, None] * self.size + offsets).view(-1))
