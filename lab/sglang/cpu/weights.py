"""Seeded weights for the tiny families that have no checkpoint."""

import zlib
from typing import Any

import torch

BYTE_TOKENS, SPECIAL_TOKENS = 256, 2  # the tiny tokenizer's words lie between them


def seed_dummy_weights() -> None:
    """SGLang's own dummy weights are so small that a reply does not depend on the KV cache."""
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = _seed


def _seed(model: Any) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and "norm" in name:
            tensor.fill_(1)
        elif tensor.is_floating_point():
            chance = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            spread = tensor.size(-1) ** -0.5
            if "embed_tokens" in name or "q_b_proj" in name:
                spread *= 4  # or attention is an even mean, and a reply repeats one word
            tensor.copy_(torch.normal(0, spread, tensor.shape, generator=chance))
    # Greedy replies are then words: never half a character, and never an early end.
    head = getattr(model, "lm_head", None)
    if shard := getattr(head, "shard_indices", None):
        assert head is not None
        tokens = shard.org_vocab_start_index + torch.arange(len(head.weight))
        words = (tokens >= BYTE_TOKENS) & (tokens < head.org_vocab_size - SPECIAL_TOKENS)
        head.weight.data[~words] = 0
