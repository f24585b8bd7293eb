"""Decides on a request as it reaches the scheduler, whichever route it came by."""

from dataclasses import dataclass
from typing import Any

from kvfence.guard.errors import Reason
from kvfence.guard.vllm.groups import Group, Kind
from kvfence.guard.vllm.seals import (
    FIELD,
    SCOPE_FIELD,
    Seal,
    Sealer,
    is_of_another_version,
    scope_of,
)

_TIMES = ("remote_blocks_expiry_time", "remote_lease_extension")


@dataclass(frozen=True)
class TransferDecision:
    """Without `is_own`, decode must not contact prefill: that would free the blocks named."""

    reason: Reason | None = None
    is_own: bool = False
    seal: Seal | None = None


def judge_transfer(
    request: Any, sealer: Sealer, groups: list[Group], tokens: int
) -> TransferDecision:
    """`tokens` is how many of the prompt's decode would pull."""
    params = request.kv_transfer_params
    if params is None:
        return TransferDecision()
    if not isinstance(params, dict):
        return TransferDecision(Reason.TRANSFER_FIELDS)
    if not params.get("do_remote_prefill"):
        # With these, vLLM waits for a pull that it never starts.
        pulls_back = params.get("do_remote_decode") and params.get("remote_block_ids")
        return TransferDecision(Reason.TRANSFER_FIELDS if pulls_back else None)
    if params.get("do_remote_decode") or not all(
        isinstance(params.get(name), int | float | None) for name in _TIMES
    ):
        return TransferDecision(Reason.TRANSFER_FIELDS)
    if (seal := Seal.parse(params.get(FIELD))) is None:
        is_mixed = is_of_another_version(params.get(FIELD))
        return TransferDecision(Reason.MIXED_PAIR if is_mixed else Reason.NO_SEAL)
    if seal.layout != sealer.layout:
        return TransferDecision(Reason.MIXED_PAIR)
    if request.abort_immediately:  # only a notice to prefill, which need not have the prompt
        scope = params.get(SCOPE_FIELD, scope_of(request.cache_salt))
        return TransferDecision(is_own=sealer.is_claimed_by(seal, params, scope))
    if not sealer.is_for(seal, params, request):
        return TransferDecision(Reason.BAD_SEAL)
    if tokens and not _line_up(params, groups, tokens):
        return TransferDecision(Reason.BAD_SEAL, is_own=True)
    return TransferDecision(is_own=True, seal=seal)


def _line_up(params: dict[str, Any], groups: list[Group], tokens: int) -> bool:
    """vLLM pairs the blocks from the end, and stops the engine if prefill has too few.

    A state must be that after the very same tokens, as later ones cannot be left out of it.
    """
    computed, remote = params["remote_num_tokens"], params["remote_block_ids"]
    return (
        computed >= tokens
        and len(remote) == len(groups)
        and all(
            group.end(computed) == group.end(tokens)
            and len(blocks) >= len(group.sent(tokens))
            and (computed == tokens or group.kind is not Kind.STATE)
            for group, blocks in zip(groups, remote, strict=True)
        )
    )
