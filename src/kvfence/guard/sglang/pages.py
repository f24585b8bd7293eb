"""Stands between SGLang and one allocator: logs its pages, wipes them, and keeps held ones back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.page_log import PageLog, upload
from kvfence.guard.tags import FRESH, Ids, PageTags

_HELD, _WITHHELD = 1, 2  # the second, once the engine has freed the page


class Pages:
    """One pool's pages. In the pool of recurrent state, a page is one request's slot."""

    def __init__(self, monitor: Monitor, allocator: Any, log: PageLog, tags: PageTags) -> None:
        self.size: int = getattr(allocator, "page_size", 1)
        self.tags = tags
        self.withheld_slots = 0  # free by the engine's books, but not in its allocator
        self.label = FRESH  # for pages that are allocated now
        self.wipe: Callable[[torch.Tensor], None] | None = None
        self.on_freed: Callable[[Ids], None] | None = None
        self.peer: Pages | None = None  # whose pages a fused `alloc_decode` takes as well
        self._allocator, self._log = allocator, log
        self._free_list = "free_slots" if hasattr(allocator, "free_slots") else "free_pages"
        self._before: torch.Tensor = require(allocator, self._free_list)
        self.device = self._before.device
        self._held, self._holding = np.zeros(len(tags.labels), np.int8), 0
        self._disowned: Ids | None = None
        self._allocated, self._taken = monitor.hook(self._log_copy), monitor.hook(self._log_taken)
        self._freeing, self._cleared = monitor.hook(self._pass_on), monitor.hook(self._take_back)
        around(allocator, "clear", self._clear)
        if hasattr(allocator, "_release_page_ids"):
            around(allocator, "merge_and_sort_free", self._merge)
            for name in ("alloc", "alloc_extend", "alloc_decode"):
                around(allocator, name, self._alloc_pages)
            around(allocator, "_release_page_ids", self._release)
        else:
            around(allocator, "alloc", self._alloc, "need_size")
            around(allocator, "free", self._free, "free_index")

    def hold(self, pages: Ids) -> None:
        """The engine may free them, but the allocator does not get them until `let_go`."""
        self._held[pages] = _HELD
        self._holding += len(pages)

    def let_go(self, pages: Ids) -> None:
        withheld = pages[self._held[pages] == _WITHHELD]
        self._held[pages] = 0
        self._holding -= len(pages)
        self.withheld_slots -= len(withheld) * self.size
        self._allocator.free(upload(withheld * self.size, self.device))

    def disown(self, pages: Ids) -> None:
        """They are free or another's already, so passing on their next free would double them."""
        if self._disowned is None:
            self._disowned = np.zeros(len(self._held), bool)
        self._disowned[pages] = True

    def unreplayed_frees(self) -> list[Ids]:
        return self._log.waiting(self._freed)

    def _alloc(self, original: Original, need_size: int) -> Any:
        if (pages := original(need_size)) is not None:
            self._allocated(pages)
        return pages

    def _log_copy(self, pages: torch.Tensor) -> None:
        """As int32, which the engine's table has too: joining one type is a single operation."""
        self._log.add(self._labelled, self.label, ids=pages.to(torch.int32, copy=True))

    def _alloc_pages(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Its result mixes old pages with new ones, which are those that left the free list."""
        pools = (self, self.peer) if self.peer and kwargs.get("swa") else (self,)
        for pool in pools:
            pool._before = pool._allocator.free_pages
        slots = original(*args, **kwargs)
        for pool in pools:
            pool._taken()
        return slots

    def _log_taken(self) -> None:
        if taken := self._before.shape[0] - self._allocator.free_pages.shape[0]:
            self._log.add(self.tags.allocated, ids=self._before[:taken])

    def _merge(self, original: Original) -> None:
        original()
        self._before = self._allocator.free_pages

    def _free(self, original: Original, free_index: torch.Tensor, **kwargs: Any) -> None:
        # A group comes by again, whole.
        if getattr(self._allocator, "free_group", None) is None and free_index.numel():
            (free_index,) = self._freeing((free_index,)) or (free_index,)
        original(free_index, **kwargs)

    def _release(self, original: Original, *pieces: torch.Tensor) -> None:
        original(*(self._freeing(pieces) or pieces))

    def _pass_on(self, pieces: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        pages = torch.cat(pieces)  # a copy, since a piece may be a view of the engine's table
        if self._holding or self._disowned is not None:
            pages = upload(self._not_held(self._not_disowned(pages.cpu().numpy())), self.device)
        self._retire(pages)
        return (pages,)

    def _not_disowned(self, pages: Ids) -> Ids:
        """Drop one free of each disowned page. Its new owner's may be in the same group."""
        if self._disowned is None:
            return pages
        # A window page that was freed early comes again as the padding page.
        pages, frees = np.unique(pages[pages > 0], return_counts=True)
        kept = pages[frees > self._disowned[pages]]
        self._disowned[pages] = False
        return kept

    def _not_held(self, pages: Ids) -> Ids:
        held = self._held[pages]
        newly = np.unique(pages[held == _HELD])
        self._held[newly] = _WITHHELD
        self.withheld_slots += len(newly) * self.size
        return pages[held == 0]

    def _clear(self, original: Original) -> None:
        original()
        self._cleared()

    def _take_back(self) -> None:
        """The allocator has been reset, and thinks that every page is free."""
        self._disowned = None
        pages = getattr(self._allocator, self._free_list)
        if self._holding:
            pages = upload(self._not_held(pages.cpu().numpy()), self.device)
            setattr(self._allocator, self._free_list, pages)
        self._retire(pages.clone())

    def _retire(self, pages: torch.Tensor) -> None:
        self._log.add(self._freed, ids=pages)
        if self.wipe:
            self.wipe(pages)

    def _labelled(self, label: int, pages: Ids) -> None:
        self.tags.allocated(pages, label)

    def _freed(self, pages: Ids) -> None:
        self.tags.freed(pages)
        if self.on_freed:
            self.on_freed(pages)
