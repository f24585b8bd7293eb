"""Which of SGLang's ways to transfer a KV cache the guard can follow."""

from typing import Any

from sglang.srt.disaggregation.utils import KVClassType, get_kv_class

from kvfence.guard.checks import ON_TRANSFERS
from kvfence.guard.sglang.channel import party
from kvfence.protocol.messages import Party

WINDOW, RECURRENT, INDEX = _STATES = "swa", "mamba", "dsa"


def is_followed(manager: Any) -> bool:
    """Mooncake, and NIXL in releases whose transfer threads wait for their own writes."""
    kind = type(manager).__name__
    waits = hasattr(manager, "_await_handles") and hasattr(manager, "poison_deferred_ack_room")
    return kind == "MooncakeKVManager" or (kind == "NixlKVManager" and waits)


def manager_of(scheduler: Any) -> Any:
    prefills = scheduler.disaggregation_mode.value == "prefill"
    name = "disagg_prefill_bootstrap_queue" if prefills else "disagg_decode_prealloc_queue"
    return getattr(scheduler, name).kv_manager


def receiver_class(scheduler: Any) -> Any:
    return get_kv_class(scheduler.transfer_backend, KVClassType.RECEIVER)


def destinations(manager: Any, room: int) -> dict[Party, Any]:
    """Where the engine will write a room's chunks, by decode rank."""
    infos = list(manager.transfer_infos.get(room, {}).values())
    return {party(info.endpoint, info.dst_port): info for info in infos if not info.is_dummy}


def is_staged(manager: Any, receiver: Any) -> bool:
    """Whether decode itself would copy the pages out of a staging buffer, which no hold covers."""
    latent = manager.is_mla_backend or getattr(manager, "is_hybrid_mla_backend", False)
    return bool(getattr(receiver, "require_staging", False)) and not latent


def uncovered(arguments: Any, scheduler: Any) -> dict[Any, str]:
    """The checks that this node's way of transferring stops, with why."""
    manager = manager_of(scheduler)
    args = getattr(manager, "kv_args", None)
    if args is None or not is_followed(manager):
        why = f"the transfer backend {arguments.disaggregation_transfer_backend!a} is not covered"
    elif others := [kind.value for kind in args.state_types if kind.value not in _STATES]:
        why = f"the transfer of {others[0]} state is not covered"
    elif getattr(args, "main_kv_page_row", False) or getattr(args, "mla_compression_ratios", None):
        why = "the transfer of a compressed KV cache is not covered"
    elif arguments.disaggregation_mode == "decode" and arguments.pp_size > 1:
        why = "--pp-size is not covered on a decode node"
    else:
        return {}
    return dict.fromkeys(ON_TRANSFERS, why)
