"""Keeps a transfer that has landed from its request until the seals have been checked."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base import KVPoll

from kvfence.guard.errors import Reason
from kvfence.guard.manifest import Ids
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.seals import Comparison, Receiving
from kvfence.guard.transfers import Transfers
from kvfence.protocol.messages import Party

_PATIENCE = 5.0  # seconds for a seal to follow its transfer
_OBSERVER_PATIENCE = 0.5  # for a rank that has never sent one, and so may have no guard


@dataclass
class _Arrival:
    writers: list[Party]
    reserved: list[Ids]
    binding: Future[bytes]
    landed: float | None = None
    comparison: Comparison | None = None
    passed: bool = False
    failure: Reason | None = None


class Gate:
    """It runs just before the engine's ranks agree on their polls, so it needs no collective.

    Only the request waits: the scheduler goes on with the others, and looks again next turn.
    """

    def __init__(
        self, node: Node, transfers: Transfers, refuse: Callable[[int, Reason, bool], None]
    ) -> None:
        self._node, self._transfers, self._refuse = node, transfers, refuse
        self._receiving = Receiving(node)
        self.layout = self._receiving.layout
        self.guarded: set[Party] = set()  # the prefill ranks that have ever signed a message
        self._arrivals: WeakKeyDictionary[Any, _Arrival] = WeakKeyDictionary()
        self._waits = node.monitor.hook(self._must_wait)
        around(utils, "_apply_metadata_gate", self._apply, "polls", "decode_reqs")

    def expect(self, req: Any, writers: list[Party], pages: Any, states: Any) -> None:
        binding = self._receiving.bind(req, self._transfers.attempt(req.bootstrap_room))
        self._arrivals[req] = _Arrival(writers, self._receiving.reserved(pages, states), binding)

    def passed(self, req: Any) -> bool:
        """Whether the request's seals matched. If so, the sweep takes over its pages."""
        arrival = self._arrivals.get(req)
        if not (arrival and arrival.passed and arrival.comparison):
            return False
        self._receiving.watch(arrival.comparison, req, arrival.reserved[0])
        del self._arrivals[req]
        return True

    def failure(self, req: Any) -> Reason:
        arrival = self._arrivals.pop(req, None)
        return (arrival and arrival.failure) or Reason.NO_SEAL

    def _apply(self, original: Original, polls: list[int], entries: Any, *args: Any) -> None:
        original(polls, entries, *args)
        for place, poll in enumerate(polls):
            if poll == KVPoll.Success and self._waits(entries[place]):
                polls[place] = int(KVPoll.Transferring)

    def _must_wait(self, entry: Any) -> bool:
        """A request that fails here waits until every rank has heard, and then ends."""
        arrival = self._arrivals.get(req := entry.req)
        if arrival is None or arrival.passed:
            return False
        if arrival.failure is None:
            self._judge(arrival, req, entry.metadata_buffer_index)
            return not arrival.passed
        return req not in self._node.aborts

    def _judge(self, arrival: _Arrival, req: Any, index: int) -> None:
        room, ownership = req.bootstrap_room, self._node.ownership
        if arrival.comparison is None:
            if (notes := self._transfers.seals(room)) is None:
                self._wait_for_seals(arrival, room)
                return
            if not (notes and all(notes)):
                self._fail(arrival, room, Reason.NO_SEAL)
                return
            arrival.comparison = self._receiving.start(notes, arrival.reserved)
        if (comparison := arrival.comparison) is None:
            self._fail(arrival, room, Reason.BAD_SEAL)
        elif ownership and ownership.in_doubt(req):
            self._fail(arrival, room, ownership.suspects.get(req, Reason.STALE_TAG))
        elif comparison.pending.ready() and arrival.binding.done():
            arrival.passed = self._receiving.matches(comparison, arrival.binding.result(), index)
            if not arrival.passed:
                self._fail(arrival, room, Reason.BAD_SEAL)

    def _wait_for_seals(self, arrival: _Arrival, room: int) -> None:
        """A prefill with no guard would never end a hold, so there the engine's word is taken."""
        now, enforcing = time.monotonic(), self._node.monitor.enforcing
        arrival.landed = arrival.landed or now
        guarded = self.guarded.issuperset(arrival.writers)
        if now - arrival.landed > (_PATIENCE if guarded or enforcing else _OBSERVER_PATIENCE):
            self._fail(arrival, room, Reason.NO_SEAL, may_write=guarded and enforcing)

    def _fail(self, arrival: _Arrival, room: int, reason: Reason, may_write: bool = False) -> None:
        arrival.failure = reason
        self._refuse(room, reason, may_write)
