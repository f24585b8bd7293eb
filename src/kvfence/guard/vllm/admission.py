"""Decides on a request as it reaches the scheduler, whichever route it came by."""

from dataclasses import dataclass
from typing import Any

from kvfence.guard.errors import Reason
from kvfence.guard.vllm.seals import FIELD, SCOPE_FIELD, Seal, Sealer, scope_of

_TIMES = ("remote_blocks_expiry_time", "remote_lease_extension")


@dataclass(frozen=True)
class TransferDecision:
    """Without `is_own`, decode must not contact prefill: that would free the blocks named."""

    reason: Reason | None = None
    is_own: bool = False
    seal: Seal | None = None


def judge_transfer(request: Any, sealer: Sealer, block_size: int) -> TransferDecision:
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
        return TransferDecision(Reason.NO_SEAL)
    if request.abort_immediately:  # only a notice to prefill, which need not have the prompt
        scope = params.get(SCOPE_FIELD, scope_of(request.cache_salt))
        return TransferDecision(is_own=sealer.is_claimed_by(seal, params, scope))
    if not sealer.is_for(seal, params, request):
        return TransferDecision(Reason.BAD_SEAL)
    # vLLM pairs the blocks from the end, and stops the engine if prefill has too few.
    if not seal.blocks == len(params["remote_block_ids"][0]) == _blocks(request, block_size):
        return TransferDecision(Reason.BAD_SEAL, is_own=True)
    return TransferDecision(is_own=True, seal=seal)


def _blocks(request: Any, block_size: int) -> int:
    return int(-(-request.num_prompt_tokens // block_size))
