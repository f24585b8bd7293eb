"""The kernels of greedy speculation with top-k 1, where a request's tree of drafts is a chain."""

import torch
from torch import Tensor

__all__ = [
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_draft_decode_metadata_cpu",
    "build_tree_kernel_efficient_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "reconstruct_indices_from_tree_mask",
    "verify_tree_greedy_cpu",
]


def assign_req_to_token_pool_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    rows, columns = _cells(requests, starts, ends)
    req_to_token[rows, columns] = slots[: len(rows)].to(req_to_token.dtype)


def assign_extend_cache_locs_cpu(
    requests: Tensor, req_to_token: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _width: int
) -> None:
    rows, columns = _cells(requests, starts, ends)
    slots[: len(rows)] = req_to_token[rows, columns]


def assign_draft_cache_locs_contiguous_cpu(
    requests: Tensor,
    req_to_token: Tensor,
    lengths: Tensor,
    slots: Tensor,
    width: int,
    top_k: int,
    steps: int,
) -> None:
    _require_chain(top_k)
    assign_extend_cache_locs_cpu(requests, req_to_token, lengths, lengths + steps, slots, width)


def build_draft_decode_metadata_cpu(
    req_to_token: Tensor, requests: Tensor, _lengths: Tensor, top_k: int, *_sizes: int
) -> Tensor:
    _require_chain(top_k)
    return req_to_token[requests]


def build_tree_kernel_efficient_cpu(
    _parents: Tensor,
    _chosen: Tensor,
    lengths: Tensor,
    mask: Tensor,
    positions: Tensor,
    nodes: Tensor,
    children: Tensor,
    siblings: Tensor,
    top_k: int,
    _steps: int,
    drafts: int,
    _mask_mode: int,
) -> None:
    _require_chain(top_k)
    tree = (positions, nodes, children, siblings)
    reconstruct_indices_from_tree_mask(mask, lengths, *tree, len(lengths), drafts)


def reconstruct_indices_from_tree_mask(
    _mask: Tensor,
    lengths: Tensor,
    positions: Tensor,
    nodes: Tensor,
    children: Tensor,
    siblings: Tensor,
    batch: int,
    drafts: int,
) -> None:
    positions.view(batch, drafts)[:] = lengths.unsqueeze(1) + torch.arange(drafts)
    nodes.view(-1)[:] = torch.arange(batch * drafts)
    children.view(batch, drafts)[:] = torch.tensor([*range(1, drafts), -1])
    siblings[:] = -1


def verify_tree_greedy_cpu(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    target_predict: Tensor,
    **_links: Tensor,
) -> None:
    wanted = target_predict.reshape(candidates.shape).tolist()
    for request, drafted in enumerate(candidates.tolist()):
        for depth, token in enumerate(wanted[request]):
            node = retrive_index[request, depth]
            predicts[node], accept_index[request, depth] = token, node
            accept_token_num[request] = depth
            if drafted[depth + 1 : depth + 2] != [token]:
                break


def fill_bonus_tokens_cpu(tokens: Tensor, accepted: Tensor, bonus: Tensor, stride: int) -> None:
    last = accepted.long().unsqueeze(1) - 1
    bonus[:] = tokens.reshape(-1, stride).gather(1, last).squeeze(1)


def fill_accept_out_cache_loc_cpu(accepted: Tensor, slots: Tensor, kept: Tensor) -> None:
    nodes = accepted[accepted >= 0].long()
    kept[: len(nodes)] = slots[nodes]


def _cells(requests: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of each request's range in `req_to_token`, one range after another."""
    ranges = [torch.arange(*both) for both in zip(starts.tolist(), ends.tolist(), strict=True)]
    return requests.long().repeat_interleave((ends - starts).long()), torch.cat(ranges)


def _require_chain(top_k: int) -> None:
    if top_k != 1:
        raise NotImplementedError("the lab speculates only with --speculative-eagle-topk=1")
