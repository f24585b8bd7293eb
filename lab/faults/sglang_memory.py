"""Where a request's bytes lie in an SGLang node on a CPU, by the buffers that it registers."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# The kind of each type of state that SGLang sends beside `kv` and `draft`.
STATE_KINDS = {"dsa": "index", "swa": "window", "mamba": "state"}


@dataclass(frozen=True)
class Buffer:
    """One layer's memory. An item is a page, or a request's recurrent state."""

    address: int
    item_bytes: int

    def item(self, index: int) -> np.ndarray:
        """A view of its bytes, through which they can be changed."""
        start = self.address + index * self.item_bytes
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.item_bytes).from_address(start))


class Memory:
    """A node's buffers by kind. A single node registers none, so only its `kv` is known."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._allocator = scheduler.token_to_kv_pool_allocator
        self.page_size: int = self._allocator.page_size
        self.buffers = {kind: found for kind, found in _registered(scheduler).items() if found}

    def slots(self, req: Any, length: int) -> torch.Tensor:
        table = self._scheduler.req_to_token_pool.req_to_token
        return table[req.kv.req_pool_idx, :length].to(torch.int64, copy=True)

    def allocations(self, req: Any, length: int) -> dict[str, tuple[Any, torch.Tensor]]:
        """For each pool, its allocator and the slots that `length` tokens still need in it."""
        slots, requests = self.slots(req, length), self._scheduler.req_to_token_pool
        found = {"kv": (getattr(self._allocator, "full_attn_allocator", self._allocator), slots)}
        if getattr(self._allocator, "swa_attn_allocator", None) is not None:
            recent = slots[-self._scheduler.sliding_window_size :]
            window = self._allocator.full_to_swa_index_mapping[recent]
            found["window"] = self._allocator.swa_attn_allocator, window[window > 0].long()
        if getattr(requests, "mamba_allocator", None) is not None:
            state = requests.req_index_to_mamba_index_mapping[req.kv.req_pool_idx].view(1)
            found["state"] = requests.mamba_allocator, state.to(torch.int64, copy=True)
        return found

    def items(self, kind: str, req: Any, length: int) -> list[int]:
        """The request's items in each buffer of `kind`, in the order of its tokens."""
        pool = kind if kind in ("window", "state") else "kv"
        _, slots = self.allocations(req, length)[pool]
        ids = slots if kind == "state" else slots // self.page_size
        return list(dict.fromkeys(ids.tolist()))

    def rows(self, slots: torch.Tensor) -> np.ndarray:
        """A copy of the main KV, with a row of bytes for each of `slots`."""
        count = (int(slots.max()) // self.page_size + 1) * self.page_size
        layers = [
            Buffer(buffer.address, count * buffer.item_bytes // self.page_size).item(0)
            for buffer in self.buffers["kv"]
        ]
        return np.hstack([layer.reshape(count, -1)[slots.numpy()] for layer in layers])


def _registered(scheduler: Any) -> dict[str, list[Buffer]]:
    queue = getattr(scheduler, "disagg_prefill_bootstrap_queue", None)
    if queue is None:
        queue = getattr(scheduler, "disagg_decode_prealloc_queue", None)
    if queue is None:
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        addresses, _, sizes = pool.get_contiguous_buf_infos()
        return {"kv": _buffers(addresses, sizes)}
    args = queue.kv_manager.kv_args
    main = len(args.kv_data_ptrs) - getattr(args, "num_draft_entries", 0)
    found = {
        "kv": _buffers(args.kv_data_ptrs[:main], args.kv_item_lens[:main]),
        "draft": _buffers(args.kv_data_ptrs[main:], args.kv_item_lens[main:]),
    }
    for at, state in enumerate(args.state_types):
        buffers = _buffers(args.state_data_ptrs[at], args.state_item_lens[at])
        found.setdefault(STATE_KINDS[state.value], []).extend(buffers)
    return found


def _buffers(addresses: list[int], sizes: list[int]) -> list[Buffer]:
    return [Buffer(address, size) for address, size in zip(addresses, sizes, strict=True) if size]
