"""Decode's pulls. The scheduler hears that one has ended only once its seal has been checked."""

from dataclasses import dataclass
from typing import Any

from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.transfers import Transfers
from kvfence.guard.vllm.seals import Seal, Sealer, Section

_RANKS = "ranks"  # vLLM reports a read once it has ended on all of them


@dataclass
class _Pull:
    places: list[range]  # in each group; the blocks before them are cached, or not needed
    ended: bool = False


class Pulls:
    def __init__(self, monitor: Monitor, transfers: Transfers, sealer: Sealer) -> None:
        self._monitor, self._transfers, self._sealer = monitor, transfers, sealer
        self.seals: dict[str, Seal] = {}
        self._pulls: dict[str, _Pull] = {}
        self._withheld: set[str] = set()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._pulls

    def places(self, request_id: str) -> list[range]:
        return self._pulls[request_id].places

    def begin(self, request_id: str, places: list[range], slots: int) -> None:
        """Called before vLLM's connector hears of the blocks, so a failure here starts no read."""
        if not self._transfers.reserve(request_id, slots, [_RANKS]):
            raise GuardError("the engine began a pull while draining, or a second for one request")
        self._pulls[request_id] = _Pull(places)

    def need_review(self, output: Any) -> bool:
        """Most steps that only poll have no news and no hold that is due."""
        if self._withheld or (output and output.finished_recving) or not self._transfers.healthy:
            return True
        return bool(self._pulls and self._transfers.overdue())

    def reads_ended(self, output: Any) -> list[str]:
        """Take in a `KVConnectorOutput`. Returns the requests whose blocks are to be checked."""
        arrived = []
        for request_id in self._pulls.keys() & (output.finished_recving or ()):
            if self._transfers.acknowledged(request_id, _RANKS):
                del self._pulls[request_id]
            elif request_id in output.failed_recving or request_id not in self.seals:
                self._end(request_id, sealed=False)  # vLLM fails it, or computes it afresh
            else:
                self._pulls[request_id].ended = True
                arrived.append(request_id)
        if arrived and self._monitor.enforcing:
            self._withheld.update(arrived)
            output.finished_recving = output.finished_recving.difference(arrived)
        return arrived

    def verify(self, request_id: str, sections: list[Section]) -> bool:
        sealed = self._sealer.matches(self.seals[request_id], sections)
        return self._end(request_id, sealed)

    def decided(self) -> set[str]:
        """Ends that the scheduler may now hear of. For a finished request it frees the blocks."""
        ready = self._withheld - self._pulls.keys()
        self._withheld -= ready
        return ready

    def request_finished(self, request_id: str) -> None:
        self.seals.pop(request_id, None)
        if (pull := self._pulls.get(request_id)) is None:
            return
        if pull.ended:
            self._end(request_id, sealed=False)
        elif not self._transfers.abort(request_id):
            del self._pulls[request_id]

    def keep_time(self, scheduler: Any) -> None:
        """vLLM steps while it holds a finished request's blocks, and once after its last ends."""
        for request_id in self._transfers.overdue():
            self._transfers.time_out(request_id)
        if not self._transfers.healthy and not scheduler.get_num_unfinished_requests():
            self._transfers.exit_if_drained()

    def _end(self, request_id: str, sealed: bool) -> bool:
        del self._pulls[request_id]
        return self._transfers.arrived(request_id, sealed)
