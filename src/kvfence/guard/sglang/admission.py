"""Turns away a request that this node cannot serve safely, before it has any page."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.managers import utils

from kvfence.guard.checks import Check
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.monitor import say
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.aborts import is_aborted
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.salts import salt_of

# Before 1.0, `max_req_input_len` is the first length that fails.
PAST_LIMIT = 0 if hasattr(utils, "get_input_length_error") else 1


class Half(Protocol):
    def has(self, room: int) -> bool: ...

    def rejection(self, req: Any) -> Reason | None: ...

    def admitted(self, req: Any) -> None: ...


def longest_prompt(node: Node) -> int | None:
    """What the pool can serve, or None with admission off."""
    if not node.monitor.settings.admission:
        return None
    scheduler = node.scheduler
    # The engine's own figure has left room for the tokens that speculation reserves.
    limit = by_engine = int(require(scheduler, "max_req_input_len") - PAST_LIMIT)
    if node.role == "prefill":
        queue = scheduler.disagg_prefill_bootstrap_queue
        slots, page = queue.max_total_num_tokens, int(scheduler.page_size)
        # Before 1.0, a prompt that leaves less than this to spare blocks the queue for ever.
        room = (slots - page - 3) // page * page
        limit = min(limit, room, getattr(queue, "max_input_len", room))
    if node.role == "decode":
        limit = min(limit, room_for_prompt(node, 0))
    if limit < 1:
        raise GuardError("the KV pool has no room for a prompt beside the reserved decode tokens")
    context, pool = scheduler.model_config.context_len, scheduler.max_total_num_tokens
    if (limit < by_engine or scheduler.max_req_len < context - 1) and node.monitor.counts:
        action = "lowered" if node.monitor.enforcing else "would lower"
        say(
            f"{action} the prompt limit to {limit} tokens: "
            f"the context is {context}, and the KV pool holds {pool}"
        )
    return limit


def room_for_prompt(node: Node, lost_slots: int) -> int:
    """Decode waits for ever for a prompt that leaves no room for its reserved tokens."""
    queue = node.scheduler.disagg_decode_prealloc_queue
    # The queue's figure is the window pool's size, where that pool has to hold the whole prompt.
    slots: int = queue.max_total_num_tokens - queue.num_reserved_decode_tokens - lost_slots
    return slots - slots % int(node.scheduler.page_size)


def room_of(req: Any) -> int | None:
    """None unless the request names a real transfer. Room 0 reads as metadata yet to come."""
    room, host = req.bootstrap_room, req.bootstrap_host
    real = isinstance(host, str) and host and host != FAKE_BOOTSTRAP_HOST
    return room if real and type(room) is int and 0 < room < 1 << 63 else None


def prompt_length(req: Any) -> int:
    """As it came, also if the engine has since cut it short or swapped it for a placeholder."""
    return max(len(req.origin_input_ids), len(req.origin_input_ids_unpadded))


class Admission:
    def __init__(
        self,
        node: Node,
        limit: int | None,
        half: Half | None,
        admitted: Sequence[Callable[[Any], None]],
    ) -> None:
        self._node, self._limit, self._half = node, limit, half
        self._listeners = admitted
        self._paired = node.role != "single"
        self._turns_away = node.monitor.hook(self._decide)
        around(node.scheduler, "_add_request_to_queue", self._add, "req", "is_retracted")

    def _add(self, original: Original, req: Any, is_retracted: bool = False, **others: Any) -> None:
        if is_retracted or not self._turns_away(req):
            original(req, is_retracted, **others)
        elif retirer := getattr(self._node.scheduler, "request_retirer", None):
            # From 1.0 on it may still be in the grammar queue, which would offer it again.
            retirer.retire_unadmitted(req)
        else:
            self._node.scheduler.output_streamer.stream_output([req], False)

    def _decide(self, req: Any) -> bool:
        node = self._node
        if node.is_own(req):
            self._admitted(req)
            return False
        node.monitor.count("screened")
        if (reason := self._rejection(req)) and node.aborts.refuse(req, reason):
            req.finished_reason = node.aborts.abort(req)
            return True
        if self._paired and self._limit and node.monitor.enforcing and is_aborted(req):
            # The engine has rejected it, and 0.5.19 would go on to transfer a placeholder.
            req.update_finish_state()
            return True
        self._admitted(req)
        if self._half and reason is not Reason.TRANSFER_FIELDS:
            self._half.admitted(req)
        return False

    def _admitted(self, req: Any) -> None:
        for listener in self._listeners:
            listener(req)

    def _rejection(self, req: Any) -> Reason | None:
        half, tokens, room = self._half, prompt_length(req), room_of(req)
        checks, hosts = self._node.monitor.checks, self._node.monitor.settings.prefill_hosts
        # Decode would read a fake transfer's pages as their last owner left them.
        if self._paired and (room is None or (half and half.has(room))):
            return Reason.TRANSFER_FIELDS
        if Check.REQUIRE_SALT in checks and not salt_of(req):
            return Reason.NO_SALT
        if Check.TAGS in checks and req.beam_group is not None:
            return Reason.NOT_COVERED
        # A node on its own may shorten a prompt: nobody else has reserved pages for the rest.
        if self._limit and tokens > self._limit and (self._paired or is_aborted(req)):
            return Reason.TOO_LONG
        address = req.bootstrap_host, req.bootstrap_port
        if hosts and Check.PREFILL_HOSTS in checks and not hosts.allow(*address):
            return Reason.PREFILL_HOST
        return half.rejection(req) if half else None
