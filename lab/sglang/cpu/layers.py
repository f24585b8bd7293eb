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


def attend_across_ranks() -> None:
    """Context parallelism, which no CPU backend has: a rank gathers every token, and keeps its own.

    SGLang still splits the prompt, runs the other layers on each part, and sends from both ranks.
    """
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.cp.base import get_cp_strategy
    from sglang.srt.layers.cp.utils import is_cp_active

    on_one_rank = TorchNativeAttnBackend.forward_extend

    def extend(
        backend: Any, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, **options: Any
    ) -> Any:
        if not is_cp_active(batch):
            return on_one_rank(backend, q, k, v, layer, batch, **options)
        strategy = get_cp_strategy()
        whole = (strategy.gather_kv_cache(part.contiguous(), batch) for part in (q, k, v))
        output = on_one_rank(backend, *whole, layer, batch, **options)
        return strategy.shard_hidden_states(output, batch)

    TorchNativeAttnBackend.forward_extend = extend
    torch.cuda.current_stream = lambda *_device: None  # the last gather asks for it


def gate_norm_in_torch() -> None:
    from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated

    def forward(norm: Any, x: Tensor, gate: Tensor, *_args: object, **_kwargs: object) -> Tensor:
        return silu(gate) * rms_norm(x, [x.size(-1)], norm.weight, norm.eps)

    FusedRMSNormGated.forward = forward
