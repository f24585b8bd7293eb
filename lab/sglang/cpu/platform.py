"""Shims for what SGLang expects of the machine: AMX, a GPU for Triton, and CUDA's host memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch


def keep_amx_backend() -> None:
    """It is the only CPU backend with MLA, sinks and speculation. Its kernels are the lab's."""
    from sglang.srt.arg_groups import attention_hook

    attention_hook._attention_backend_platform_fallbacks = lambda _arguments: {}


def interpret_triton() -> None:
    """As TRITON_INTERPRET=1 does, but only for kernels that are called."""
    from sglang.srt.mem_cache import allocation
    from triton.runtime import interpreter, jit

    interpreted = cache(interpreter.InterpretedFunction)

    def launch(kernel: Any, *args: object, **kwargs: object) -> Any:
        return interpreted(kernel.fn).run(*args, **kwargs)

    def call(kernel: Any, *args: object, **kwargs: object) -> Any:
        return interpreted(kernel.fn)(*args, **kwargs)

    jit.JITFunction.run, jit.JITFunction.__call__ = launch, call
    allocation.get_last_loc = allocation.get_last_loc_torch


def leave_host_memory_unpinned() -> None:
    from sglang.srt.mem_cache.pool_host import common, dsa, mha, mla

    common._cuda_host_register = lambda *_args, **_kwargs: None
    torch.Tensor.pin_memory = lambda tensor, *_args, **_kwargs: tensor
    zeros = torch.zeros  # a storage back end reads each page into a new, pinned tensor
    torch.zeros = lambda *args, **kwargs: zeros(*args, **kwargs | {"pin_memory": False})
    for module in (dsa, mha, mla):  # each imports it only on a GPU
        module.transfer_kv_direct = _copy_slots


def _copy_slots(
    src_layers: Sequence[torch.Tensor],
    dst_layers: Sequence[torch.Tensor],
    src_indices: torch.Tensor,
    dst_indices: torch.Tensor,
    page_size: int,
) -> None:
    del page_size  # the real kernel's hint for joining copies
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices].reshape(-1, *target.shape[1:])


def register_kv_as_host_memory() -> None:
    from sglang.srt.disaggregation.nixl import conn, transport

    transport._mem_kind = lambda _device: "DRAM"
    conn.NixlKVSender.supports_host_tensor_indices = False  # that path pins memory
