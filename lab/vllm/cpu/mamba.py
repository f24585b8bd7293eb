"""Checkpoints of Mamba's state in mid-prompt, which vLLM's prefix cache needs and its CPU lacks."""

from itertools import pairwise
from typing import Any

import torch


def keep_checkpoints() -> None:
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.model_executor.layers.mamba.ops import ssd_combined

    whole = ssd_combined._mamba_chunk_scan_combined_fwd

    def scan(x: Any, dt: Any, a: Any, b: Any, c: Any, size: int, out: Any, **more: Any) -> Any:
        """The state after each chunk. The CPU's scan gives only that after each sequence."""
        if not more["return_intermediate_states"]:
            return whole(x, dt, a, b, c, size, out, **more)
        firsts, edges = more["cu_seqlens"].tolist(), more["cu_chunk_seqlens"].tolist()
        initial, states = more["initial_states"], list[Any]()
        for start, end in pairwise(edges):
            if start not in firsts:
                state = states[-1]
            else:
                state = None if initial is None else initial[firsts.index(start)][None]
            part = slice(start, end)
            one = {"initial_states": state, "cu_seqlens": torch.tensor([0, end - start])}
            one["return_intermediate_states"] = False
            states.append(
                whole(x[part], dt[part], a, b[part], c[part], size, out[part], **more | one)
            )
        return torch.cat(states)

    ssd_combined._mamba_chunk_scan_combined_fwd = scan
    mamba_mixer2.store_prefill_checkpoint = _store


def _store(
    checkpoint: Any,
    chunks: Any,
    inputs: Any,
    convolutions: Any,
    chunk_states: Any,
    states: Any,
    starts: Any,
    *,
    state_len: int,
) -> None:
    """In place of a Triton kernel."""
    for row, offset in enumerate(checkpoint.checkpoint_offsets.tolist()):
        if offset > 0:
            block, end = checkpoint.state_indices[row], starts[row] + offset
            convolutions[block, :, :state_len] = inputs[:, end - state_len : end]
            states[block] = chunk_states[chunks[row]]
