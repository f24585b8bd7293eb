"""Keeps an ended transfer's pages and metadata slot from reuse until no write can land in them."""

import os
import signal
import time
from dataclasses import dataclass
from typing import Any

from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.admission import prompt_length, room_for_prompt
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.ownership import Hold
from kvfence.guard.transfers import Transfers

_EXPECTANT = 1.0  # seconds in which an acknowledgement is likely
_NAP = 0.005


@dataclass
class _Hold:
    pages: Hold
    index: int
    overdue: bool = False


class Holds:
    """The engine ends the request as usual. Only its allocators do not get these back yet."""

    def __init__(self, node: Node, transfers: Transfers) -> None:
        self._node, self._transfers = node, transfers
        self._holds: dict[int, _Hold] = {}
        self._newest = -_EXPECTANT
        scheduler = node.scheduler
        self._indexes = scheduler.req_to_metadata_buffer_idx_allocator
        # Its own holds end on a timeout, keep the node from going idle, and are lost in a flush.
        require(scheduler.disagg_decode_transfer_queue, "enable_deferred_kv_release")
        scheduler.disagg_decode_transfer_queue.enable_deferred_kv_release = False
        around(self._indexes, "free", self._free_index, "free_index")
        self._prealloc = scheduler.disagg_decode_prealloc_queue
        around(self._prealloc, "_update_handshake_waiters", self._pass_over)
        around(scheduler, "maybe_sleep_on_idle", self._sleep)

    def leaves_room(self, req: Any) -> bool:
        """Whether the request fits beside the quarantine. If so, its reply is cut to fit too."""
        node, tokens = self._node, prompt_length(req)
        lost = sum(h.pages.slots for h in self._holds.values() if h.overdue)
        if not lost:
            return True
        if tokens > room_for_prompt(node, lost):
            return False
        most = node.scheduler.max_total_num_tokens - lost - tokens
        req.sampling_params.max_new_tokens = min(req.sampling_params.max_new_tokens, most)
        return True

    def begin(self, room: int, pages: Hold, index: int) -> None:
        self._holds[room] = _Hold(pages, index)
        self._newest = time.monotonic()

    def time_out(self, room: int) -> None:
        self._holds[room].overdue = True
        self._transfers.time_out(room)
        # Short prompts use up the metadata slots long before the budget of pages.
        lost = sum(hold.overdue for hold in self._holds.values())
        if self._transfers.healthy and 2 * lost > self._indexes.size:
            self._transfers.drain()

    def end(self, room: int) -> None:
        hold = self._holds.pop(room)
        if self._node.ownership:
            self._node.ownership.release(hold.pages)
        self._node.scheduler.disagg_metadata_buffers.bootstrap_room[hold.index] = 0
        self._indexes.free(hold.index)

    def _pass_over(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """The engine serves its queue in order, and would stop at a request that cannot fit."""
        original(*args, **kwargs)
        if self._holds:
            queue = self._prealloc.queue
            for entry in queue if isinstance(queue, list) else queue.items():
                if entry.waiting_for_input and not self.leaves_room(entry.req):
                    entry.waiting_for_input = False

    def _free_index(self, original: Original, free_index: int) -> None:
        if all(hold.index != free_index for hold in self._holds.values()):
            original(free_index)

    def _sleep(self, original: Original) -> None:
        """Called when no request is left. The engine's sleep ends only for a new one."""
        self._transfers.exit_if_drained(_stop_server)
        if self._holds and time.monotonic() < self._newest + _EXPECTANT:
            time.sleep(_NAP)
        else:
            original()


def _stop_server() -> None:
    os.kill(os.getppid(), signal.SIGQUIT)  # as the scheduler does when it fails
