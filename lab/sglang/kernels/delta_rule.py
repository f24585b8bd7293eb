"""The kernels of a gated delta net, Qwen3-Next's recurrent layer. They update state in place."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus

__all__ = [
    "causal_conv1d_fn_cpu",
    "causal_conv1d_update_cpu",
    "chunk_gated_delta_rule_cpu",
    "fused_gdn_gating_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
]


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_unused: object,
) -> Tensor:
    output = torch.empty_like(x)
    for at, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[at])]
        if not has_initial_state[at]:
            state.zero_()
        output[:, start:end] = _convolve(x[:, start:end], state, weight, bias, activation)
    return output


def causal_conv1d_update_cpu(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_state_indices: Tensor,
) -> Tensor:
    output = torch.empty_like(x)
    for at, slot in enumerate(conv_state_indices.tolist()):
        output[at] = _convolve(x[at].unsqueeze(1), states[slot], weight, bias, activation).flatten()
    return output


def fused_gdn_gating_cpu(
    log_rate: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The logarithm of each token's decay, and the strength of its write."""
    log_decay = -softplus(a.float() + dt_bias) * torch.exp(log_rate.float())
    return log_decay.unsqueeze(0), torch.sigmoid(b).unsqueeze(0)


def chunk_gated_delta_rule_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    **_unused: object,
) -> tuple[Tensor, None, None]:
    """Inputs are [1, token, head, width], and a slot of state is [head, value, key]."""
    group = v.size(2) // k.size(2)
    keys = normalize(k[0].float(), dim=2).repeat_interleave(group, 1)
    queries = normalize(q[0].float(), dim=2).repeat_interleave(group, 1) / q.size(3) ** 0.5
    decays, output = g[0].exp(), torch.empty_like(v)
    for at, bounds in enumerate(pairwise(cu_seqlens.tolist())):
        state = initial_state[int(initial_state_indices[at])]
        for token in range(*bounds):
            key = keys[token].unsqueeze(1)
            state.mul_(decays[token].view(-1, 1, 1))
            error = v[0, token] - (state * key).sum(2)
            state.addcmul_((beta[0, token].unsqueeze(1) * error).unsqueeze(2), key)
            output[0, token] = (state * queries[token].unsqueeze(1)).sum(2)
    return output, None, None


def fused_sigmoid_gating_delta_rule_update_cpu(
    *, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, **named: Tensor
) -> Tensor:
    gates = fused_gdn_gating_cpu(named["A_log"], a, b, dt_bias)
    state = named["initial_state_source"], named["cu_seqlens"], named["initial_state_indices"]
    return chunk_gated_delta_rule_cpu(q, k, v, *gates, *state)[0]


def _convolve(
    inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    """`inputs` is [channel, token]. `state` holds the inputs before them, and is moved on."""
    history = torch.hstack([state.to(inputs.dtype), inputs])
    state[:] = history[:, inputs.size(1) :]
    taps = weight.reshape(len(inputs), 1, -1)
    output = (history.unfold(1, taps.size(2), 1) * taps).sum(2)
    if bias is not None:
        output += bias.unsqueeze(1)
    return silu(output) if activation else output
