"""A stand-in for SGLang's scheduler: the engine's own allocators, and no model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakSet

import numpy as np
import torch
from sglang.srt.mem_cache import common
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from kvfence.guard.digest import Digester
from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Settings
from kvfence.guard.sglang.ownership import Ownership
from kvfence.guard.sglang.steps import Steps

PLAIN, _SPECULATING = (SimpleNamespace(is_none=each) for each in (True.__bool__, False.__bool__))


@dataclass(slots=True)
class Row:
    req_pool_idx: Any = None
    cache_protected_len: int = 0
    kv_committed_len: int = 0
    kv_allocated_len: int = 0
    mamba_pool_idx: Any = None
    mamba_ping_pong_track_buffer: Any = None

    @property
    def holds_kv(self) -> bool:
        return self.req_pool_idx is not None


@dataclass(eq=False)
class Request:
    rid: str
    cache_salt: str
    origin_input_ids: range
    kv: Row = field(default_factory=Row)
    extra_key = beam_group = finished_reason = to_finish = None

    def finished(self) -> bool:
        return False


class Store:
    """Bytes by page, listed as an engine's pool lists them."""

    def __init__(self, pages: int, page_bytes: int) -> None:
        self.data = torch.ones((pages, page_bytes), dtype=torch.uint8)

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        return [self.data.data_ptr()], [self.data.nbytes], [self.data.shape[1]]


class Scheduler:
    """`launch` and `finish` are a step's two halves, so that several can be in flight."""

    draft_worker, enable_hierarchical_cache, sliding_window_size = None, False, 0
    pp_group = SimpleNamespace(world_size=1)

    def __init__(self, allocator: Any, requests: int, tokens: int) -> None:
        self.token_to_kv_pool_allocator, self.page_size = allocator, allocator.page_size
        self.table = torch.zeros((requests, tokens), dtype=torch.int32)
        self.req_to_token_pool = SimpleNamespace(req_to_token=self.table)
        self.tree_cache = SimpleNamespace(
            disable=False, evict=lambda params: None, checkpoint=lambda req, swap=int: swap()
        )
        methods = {"_check_pool_invariant": staticmethod(lambda pool_name, available: available)}
        self.invariant_checker: Any = type("Checker", (), methods)()
        self.max_total_num_tokens = allocator.size
        self.refused: dict[str, Reason] = {}
        self.release: Callable[..., None] = self._release
        self._rows, self._launches = list(range(requests)), 0

    def guard(self, settings: Settings, digester: Digester) -> Ownership:
        """Put the guard's real hooks on it, as on one rank."""
        monitor = Monitor(settings)
        monitor.fail = _reraise  # type: ignore[method-assign]
        ownership, handlers = Ownership(monitor, self, digester, lambda: None), dict[str, Any]()
        node: Any = SimpleNamespace(
            monitor=monitor,
            scheduler=self,
            ranks=SimpleNamespace(
                subscribe=handlers.__setitem__,
                announce=lambda kind, *payload: handlers[kind](*payload),
                gather=list,
            ),
            refuse_running=lambda req, reason: self.refused.setdefault(req.rid, reason),
            after_forward=lambda: None,
            before_release=None,
            needs_flush=False,
            tainted=WeakSet(),
            role="single",
        )
        self.guards_node = node
        with mock.patch.object(common, "release_kv_cache", self._release):
            Steps(node, ownership)
            self.release = common.release_kv_cache
        return ownership

    def admit(self, rid: str, tokens: int, salt: str = "", prefix: Any = ()) -> Request:
        """`prefix` is the slots of a cached prefix."""
        req = Request(rid, salt, range(tokens))
        req.kv.req_pool_idx = self._rows.pop()
        req.kv.cache_protected_len = req.kv.kv_allocated_len = len(prefix)
        self.table[req.kv.req_pool_idx, : len(prefix)] = torch.as_tensor(prefix)
        self.grow([req], tokens - len(prefix))
        return req

    def grow(self, reqs: list[Request], tokens: int) -> None:
        size, rows, starts, wanted = self.page_size, [], [], []
        for kv in (req.kv for req in reqs):
            start = -(-kv.kv_allocated_len // size) * size
            kv.kv_committed_len = kv.kv_allocated_len = kv.kv_allocated_len + tokens
            if kv.kv_allocated_len > start:
                rows.append(kv.req_pool_idx)
                starts.append(start)
                wanted.append(-(-(kv.kv_allocated_len - start) // size) * size)
        if wanted:
            slots, table = self.token_to_kv_pool_allocator.alloc(sum(wanted)), self.table.numpy()
            own = np.split(slots.numpy(), np.cumsum(wanted)[:-1])
            for row, start, each in zip(rows, starts, own, strict=True):
                table[row, start : start + len(each)] = each

    def slots(self, req: Request) -> torch.Tensor:
        return self.table[req.kv.req_pool_idx, : req.kv.kv_allocated_len].long()

    def launch(self, reqs: list[Request], decode: bool = True, **fields: Any) -> Any:
        batch = SimpleNamespace(reqs=reqs, forward_mode=ForwardMode.DECODE)
        if not decode:
            batch.forward_mode = ForwardMode.EXTEND
            batch.prefix_lens = [req.kv.cache_protected_len for req in reqs]
            batch.decoding_reqs = batch.mamba_cow_src_indices = None
        vars(batch).update({"spec_algorithm": _SPECULATING, "seq_lens_cpu": None} | fields)
        self.run_batch(batch)
        return batch

    def finish(self, batch: Any) -> None:
        self.process_batch_result(batch, None)

    def run_batch(self, batch: Any) -> None:
        batch.forward_iter = self._launches = self._launches + 1

    def process_batch_result(self, batch: Any, result: Any) -> None:
        """There are no tokens to send."""

    def flush_cache(self, empty_cache: bool = True) -> None:
        self.token_to_kv_pool_allocator.clear()

    def on_idle(self) -> None:
        """There is nothing to tidy."""

    def _release(self, req: Request, tree_cache: Any = None, cache: bool = False) -> None:
        start = req.kv.cache_protected_len
        if not cache:
            self.token_to_kv_pool_allocator.free_segment(self.slots(req)[start:], start_pos=start)
        self._rows.append(req.kv.req_pool_idx)
        req.kv.req_pool_idx = None


def _reraise(error: BaseException) -> None:
    raise error
