"""The guard's state in the scheduler's process, and what it does at each of vLLM's events."""

from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor, say
from kvfence.guard.transfers import Transfers
from kvfence.guard.vllm.admission import TransferDecision, judge_transfer
from kvfence.guard.vllm.blocks import Blocks
from kvfence.guard.vllm.pulls import Pulls
from kvfence.guard.vllm.rpc import WorkerCall, WorkerCalls
from kvfence.guard.vllm.seals import FIELD, Sealer
from kvfence.guard.vllm.stand_alone import Refusals
from kvfence.guard.vllm.wipes import Wipes


class SchedulerGuard:
    def __init__(self, monitor: Monitor, scheduler: Any, executor: Any, sealer: Sealer) -> None:
        self._monitor, self._scheduler, self._sealer = monitor, scheduler, sealer
        self._block_size: int = scheduler.block_size
        self.blocks = Blocks(scheduler)
        slots = (len(self.blocks.pool.blocks) - 1) * self._block_size  # less the null block
        self.transfers = Transfers(monitor, slots, self._limit(slots))
        self.pulls = Pulls(monitor, self.transfers, sealer)
        self.wipes = Wipes() if monitor.settings.wipe and monitor.enforcing else None
        self._calls = WorkerCalls(monitor.settings, executor, self._block_size, self.blocks.table)
        self._digests: dict[str, list[bytes]] = {}  # of prompts that are computed for decode
        self._pulled: set[str] = set()  # live requests that count as verified only by their seal
        self._refused: set[str] = set()
        self.refusals = Refusals(scheduler)

    def admit(self, request: Any) -> Reason | None:
        """Before the scheduler has the request. Pass a reason to `refuse` once it has."""
        if request.request_id in self._scheduler.requests:  # more input for an admitted one
            return None
        self._monitor.count("screened")
        verdict = TransferDecision()
        if self._scheduler.connector is not None:
            verdict = judge_transfer(request, self._sealer, self._block_size)
        reason = verdict.reason or self.transfers.rejection(request.num_prompt_tokens)
        if self._monitor.settings.require_salt and not request.cache_salt:
            reason = Reason.NO_SALT
        if self._monitor.enforcing and (reason or request.abort_immediately) and not verdict.is_own:
            request.kv_transfer_params = None
        if verdict.seal:
            self.pulls.seals[request.request_id] = verdict.seal
        return None if request.abort_immediately else reason

    def refuse(self, request_id: str, reason: Reason) -> None:
        request = self._scheduler.requests.get(request_id)
        if request is None or request_id in self._refused:
            return
        if not request.is_finished():  # else its blocks are only held, or pinned for decode
            self._refused.add(request_id)
        if not self._monitor.refuses(request_id, reason) or request.is_finished():
            return
        self.refusals.end(request, reason)

    def allocated(self, blocks: list[Any]) -> None:
        ids = [block.block_id for block in blocks]
        self.blocks.allocated(ids)
        self._calls.allocated(ids)
        if self.wipes:
            self.wipes.allocated(ids)

    def freed(self, blocks: list[Any]) -> None:
        if ids := [each.block_id for each in blocks if each.ref_cnt <= 0 and not each.is_null]:
            self.blocks.freed(ids)
        if self.wipes:
            self.wipes.released(blocks)

    def given_blocks(self, request: Any, local_tokens: int, remote_tokens: int) -> None:
        request_id, shared = request.request_id, local_tokens // self._block_size
        if remote_tokens:
            slots = (len(self.blocks.table(request_id)) - shared) * self._block_size
            self.pulls.begin(request_id, shared, slots)
            self._pulled.add(request_id)
        elif request_id not in self.blocks:
            params = self._scheduler.connector and request.kv_transfer_params
            for_decode = isinstance(params, dict) and bool(params.get("do_remote_decode"))
            self._calls.computing(request, for_decode)
            if for_decode:
                self._digests[request_id] = []
        self.blocks.expect(request, shared)

    def giving_up_blocks(self, request: Any) -> None:
        """At its end or a preemption. The blocks of a pull under way must stay the request's."""
        if request.request_id not in self.pulls:
            self.blocks.forget(request.request_id)
        self._calls.forget(request.request_id)

    def finishing(self, request: Any) -> None:
        request_id = request.request_id
        counted = request_id in self._pulled or request_id in self._refused
        if request_id in self.blocks and not counted:
            self._monitor.count("verified")
        self._pulled.discard(request_id)
        self._refused.discard(request_id)
        self.pulls.request_finished(request_id)
        self._calls.forget(request_id)

    def finished(self, request: Any, params: dict[str, Any] | None) -> None:
        if (digests := self._digests.pop(request.request_id, None)) and params:
            params[FIELD] = str(self._sealer.seal(request, params, digests))

    def check_tags(self) -> None:
        stale = self.blocks.stale()
        touched = [each for request_id in stale for each in self._sharing_writes(request_id)]
        self._end_all([*stale, *touched], Reason.STALE_TAG)
        for request_id in stale:
            self.blocks.forget(request_id)

    @property
    def has_orders(self) -> bool:
        return bool(self._calls.arrivals or (self.wipes and self.wipes.due))

    def wipe(self) -> WorkerCall | None:
        """Between steps, when none may follow."""
        return self._calls.wipe(self.wipes.take() if self.wipes else [])

    def before_step(self) -> WorkerCall | None:
        return self._calls.before_step(self.wipes.take() if self.wipes else [])

    def after_step(self, scheduled: dict[str, int]) -> WorkerCall | None:
        return self._calls.after_step(scheduled)

    def review(self, before: WorkerCall | None, after: WorkerCall | None, output: Any) -> None:
        """Act on the ranks' answers, before the scheduler takes in the step's output."""
        for read in before.reads if before else ():
            if before and read.request in self.pulls:
                self._verify(read.request, before.digests(read))
        for read in after.reads if after else ():
            if after and read.request in self._digests:
                self._digests[read.request][read.first :] = after.digests(read)
        for request_id, blocks in after.changed() if after else ():
            self._end_all([request_id, *self.blocks.holders(blocks)], Reason.OVERWRITTEN)
            if self._monitor.enforcing:
                self.blocks.pool.evict_blocks(set(blocks))
        if self._scheduler.connector is not None:
            self._review_pulls(output)

    def _limit(self, slots: int) -> int:
        if not self._monitor.settings.admission:
            return 1 << 62
        context: int = self._scheduler.max_model_len
        if slots < context:
            say(f"admits prompts of {slots} tokens: the pool is below the context of {context}")
        return min(slots, context)

    def _verify(self, request_id: str, digests: list[bytes]) -> None:
        if self.pulls.verify(request_id, digests):
            self._monitor.count("verified")
        else:
            self.refuse(request_id, Reason.BAD_SEAL)

    def _review_pulls(self, output: Any) -> None:
        if output.kv_connector_output:
            for request_id in self.pulls.reads_ended(output.kv_connector_output):
                request = self._scheduler.requests[request_id]
                self._calls.arrived(request, self.pulls.first(request_id))
        if decided := self.pulls.decided():
            news = output.kv_connector_output = output.kv_connector_output or KVConnectorOutput()
            news.finished_recving = decided.union(news.finished_recving or ())
        self.pulls.keep_time(self._scheduler)

    def _sharing_writes(self, request_id: str) -> list[str]:
        """Who else has a block that this request's step or pull may be writing."""
        if request_id in self.pulls:
            first = self.pulls.first(request_id)
        elif request := self._scheduler.requests.get(request_id):
            first = (request.num_computed_tokens - request.num_in_flight_tokens) // self._block_size
        else:
            return []
        return self.blocks.holders(self.blocks.table(request_id)[first:])

    def _end_all(self, requests: list[str], reason: Reason) -> None:
        requests = list(dict.fromkeys(requests))
        if self._monitor.enforcing:
            for request_id in requests:
                self.blocks.restore_references(request_id)
                self.blocks.pool.evict_blocks(set(self.blocks.table(request_id)))
        for request_id in requests:
            self.refuse(request_id, reason)
