"""Kernels that move KV between slots, or between a pool and HiCache's host tier."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["copy_all_layer_kv_cache_cpu", "transfer_kv_direct"]


def copy_all_layer_kv_cache_cpu(
    addresses: Tensor, slot_bytes: Tensor, targets: Tensor, sources: Tensor
) -> None:
    if not len(targets):
        return
    slots = 1 + int(max(targets.max(), sources.max()))
    for address, size in zip(addresses.tolist(), slot_bytes.tolist(), strict=True):
        memory = (ctypes.c_char * (slots * size)).from_address(address)
        layer = torch.frombuffer(memory, dtype=torch.uint8).view(slots, size)
        layer[targets] = layer[sources]


def transfer_kv_direct(
    src_layers: Sequence[Tensor],
    dst_layers: Sequence[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    del page_size  # the real kernel's hint for joining copies
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].reshape(-1, *target.shape[1:])
