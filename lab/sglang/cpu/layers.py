"""Shims for the layers that SGLang can compute only on a GPU or with AMX."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

INDEX_PAGE, INDEX_WIDTH = 64, 128  # a page of the index is its tokens' keys, then their scales


def use_plain_rope() -> None:
    """For MLA models, whose CPU path knows only DeepSeek's scaled rotary embedding."""
    from sglang.srt.layers.rotary_embedding import factory

    # The last argument is the device.
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
    torch.cuda.synchronize = lambda *_device: None  # the MTP head calls it


def fill_sparse_index() -> None:
    """The indexer stores bytes of its input in the real index buffer, and selects no tokens.

    Attention is then dense, as it is on a GPU below `index_topk` tokens.
    """
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.model_executor.forward_context import get_attn_backend

    def store(_self: object, x: Tensor, *, forward_batch: Any, layer_id: int, **_: object) -> None:
        pool, slots = get_attn_backend().token_to_kv_pool, forward_batch.out_cache_loc
        index = pool.index_k_with_scale_buffer[layer_id - pool.start_layer]
        columns = (slots % INDEX_PAGE * INDEX_WIDTH).unsqueeze(1) + torch.arange(INDEX_WIDTH)
        keys = x.contiguous().view(torch.uint8)[:, :INDEX_WIDTH]
        index[(slots // INDEX_PAGE).unsqueeze(1), columns] = keys

    Indexer.forward = Indexer.forward_k_only = store
    torch.cuda.get_device_capability = lambda *_device: (9, 0)


def gate_norm_in_torch() -> None:
    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated

    def forward(norm: Any, x: Tensor, gate: Tensor, *_args: object, **_kwargs: object) -> Tensor:
        return silu(gate) * rms_norm(x, [x.size(-1)], norm.weight, norm.eps)

    FusedRMSNormGated.forward = forward
