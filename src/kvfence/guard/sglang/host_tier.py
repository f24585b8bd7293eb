"""Carries pages' labels to HiCache's host pools and back, so a loaded page is still checked."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.page_log import PageLog
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.pools import Kind
from kvfence.guard.tags import FREE, UNKNOWN, Ids


class HostTier:
    """The labels move with the copies that the controller really starts.

    A host page that no device page was written to has no label. With a storage tier attached it
    came from there, and its first reader's label is taken on trust.
    """

    def __init__(
        self, monitor: Monitor, controller: Any, log: PageLog, pools: Mapping[Kind, Pages]
    ) -> None:
        self._controller, self._log, self._pools = controller, log, pools
        self._labels: dict[Kind, Ids] = {}
        self._allocated, self._started = monitor.hook(self._unlabel), monitor.hook(self._log_queue)
        group = controller.mem_pool_host
        for kind, pages in pools.items():
            host = require(group, "entry_map")[kind].host_pool
            self._labels[kind] = np.zeros(host.size // pages.size + 1, np.int64)
            around(host, "alloc", partial(self._alloc, kind), "need_size")
        around(controller, "start_writing", partial(self._start, "write_queue", self._written))
        around(controller, "start_loading", partial(self._start, "load_queue", self._loaded))

    def _alloc(self, kind: Kind, original: Original, *args: Any, **kwargs: Any) -> Any:
        if (slots := original(*args, **kwargs)) is not None:
            self._allocated(kind, slots)
        return slots

    def _unlabel(self, kind: Kind, slots: Any) -> None:
        label = UNKNOWN if self._controller.enable_storage else FREE
        self._log.add(self._labels[kind].put, self._host_pages(kind, slots), label)

    def _start(self, queue: str, action: Original, original: Original) -> Any:
        if operations := getattr(self._controller, queue):
            self._started(operations, action)
        return original()

    def _log_queue(self, operations: list[Any], action: Original) -> None:
        for kind, copy in self._copies(operations):
            if copy.host_indices is not None and copy.host_indices.numel():
                pages = self._pools[kind]
                ids = copy.device_indices[:: pages.size].to(pages.device) // pages.size
                self._log.add(action, kind, self._host_pages(kind, copy.host_indices), ids=ids)

    def _copies(self, operations: list[Any]) -> Iterator[tuple[Kind, Any]]:
        """The other pools, such as the draft's and the sparse index, share these pools' ids."""
        for operation in operations:
            yield Kind.MAIN, operation
            for transfer in operation.pool_transfers or ():
                if transfer.name in self._pools:
                    yield Kind(transfer.name), transfer

    def _host_pages(self, kind: Kind, slots: Any) -> Ids:
        size = self._pools[kind].size
        return slots[::size].cpu().numpy() // size

    def _written(self, kind: Kind, host: Ids, pages: Ids) -> None:
        self._labels[kind][host] = self._pools[kind].tags.labels[pages]

    def _loaded(self, kind: Kind, host: Ids, pages: Ids) -> None:
        self._pools[kind].tags.allocated(pages, self._labels[kind][host])
