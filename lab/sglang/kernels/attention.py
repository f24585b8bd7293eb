"""The two kernels of SGLang's `intel_amx` attention backend. Arguments come by position."""

import torch
from torch import Tensor

__all__ = ["decode_attention_cpu", "extend_attention_cpu"]


def extend_attention_cpu(
    queries: Tensor,
    new_keys: Tensor | None,
    new_values: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    _key_scale: object,
    _value_scale: object,
    req_to_token: Tensor,
    requests: Tensor,
    lengths: Tensor,
    new_lengths: Tensor,
    starts: Tensor,
    _longest: int,
    scale: float,
    _logit_cap: float,
    _is_cross_attention: bool,
    window: int,
    _encoder_lengths: object,
    sinks: Tensor | None,
    *_tree_mask: object,  # a chain of drafts needs only the causal mask
) -> None:
    for at, request in enumerate(requests.tolist()):
        new = slice(int(starts[at]), int(starts[at] + new_lengths[at]))
        # With no cached prefix, MLA attends over whole heads, not over the stored latent.
        if new_keys is not None and new_keys.size(-1) != key_cache.size(-1):
            keys, values = new_keys[new], new_values[new]
        else:
            slots = req_to_token[request, : int(lengths[at])].long()
            keys, values = key_cache[slots], value_cache[slots]
        output[new] = _causal_attention(queries[new], keys, values, scale, window, sinks)


def decode_attention_cpu(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    _key_scale: object,
    _value_scale: object,
    output: Tensor,
    new_keys: Tensor | None,
    new_values: Tensor,
    new_slots: Tensor,
    _scratch: Tensor,
    req_to_token: Tensor,
    requests: Tensor,
    lengths: Tensor,
    scale: float,
    _logit_cap: float,
    _is_cross_attention: bool,
    window: int,
    _encoder_lengths: object,
    sinks: Tensor | None,
) -> None:
    if new_keys is not None:
        for cache, new in (key_cache, new_keys), (value_cache, new_values):
            cache[new_slots] = new.reshape(-1, *cache.shape[1:])
    for at, request in enumerate(requests.tolist()):
        slots = req_to_token[request, : int(lengths[at])].long()
        keys, values = key_cache[slots], value_cache[slots]
        output[at] = _causal_attention(queries[at, None], keys, values, scale, window, sinks)[0]


def _causal_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, sinks: Tensor | None
) -> Tensor:
    """Each tensor is [token, head, width], and the queries are those of the last tokens."""
    new, heads, length = queries.size(0), queries.size(1), keys.size(0)
    # As [KV head, query head of its group, token, width], in float32: a CPU's bfloat16 is slow.
    grouped = queries.float().transpose(0, 1).unflatten(0, (keys.size(1), -1))
    scores = scale * grouped @ keys.float().permute(1, 2, 0)[:, None]
    visible = torch.ones(new, length, dtype=torch.bool).tril(length - new)
    if window > 0:
        visible = visible.triu(length - new - window + 1)
    scores = scores.masked_fill(~visible, float("-inf"))
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:  # a sink takes a share of a head's attention, and has no value
        total = torch.logaddexp(total, sinks.float().view(keys.size(1), -1, 1, 1))
    mixed = (scores - total).exp() @ values.float().transpose(0, 1)[:, None]
    return mixed.reshape(heads, new, -1).transpose(0, 1)
