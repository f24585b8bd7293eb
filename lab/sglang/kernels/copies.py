"""A kernel that moves KV between slots."""

import ctypes

import torch
from torch import Tensor

__all__ = ["copy_all_layer_kv_cache_cpu"]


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
