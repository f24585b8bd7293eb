"""The guard's state in the scheduler's process, and what it does at each of vLLM's events."""

from dataclasses import dataclass, field
from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor, say
from kvfence.guard.patching import require
from kvfence.guard.transfers import Transfers
from kvfence.guard.vllm import releases
from kvfence.guard.vllm.admission import TransferDecision, judge_transfer
from kvfence.guard.vllm.blocks import Blocks
from kvfence.guard.vllm.groups import groups_of
from kvfence.guard.vllm.pulls import Pulls
from kvfence.guard.vllm.rpc import WorkerCall, WorkerCalls
from kvfence.guard.vllm.seals import FIELD, Sealer, Section, prompt_of
from kvfence.guard.vllm.stand_alone import Refusals
from kvfence.guard.vllm.wipes import Wipes


@dataclass
class _Sealing:
    """A request that is computed for decode."""

    prompt: bytes
    sections: list[Section] = field(default_factory=list)


class SchedulerGuard:
    def __init__(self, monitor: Monitor, scheduler: Any, executor: Any, sealer: Sealer) -> None:
        self._monitor, self._scheduler, self._sealer = monitor, scheduler, sealer
        self.groups = groups_of(scheduler)
        self.blocks = Blocks(scheduler, self.groups)
        self._block_slots = min(group.block_size for group in self.groups)
        blocks = len(self.blocks.pool.blocks) - 1  # less the null block
        self.transfers = Transfers(monitor, blocks * self._block_slots, self._limit(blocks))
        if scheduler.connector is not None:
            nixl = require(scheduler.connector, "connector_scheduler")
            self._tokens_to_pull = releases.tokens_to_pull(nixl)
        self.pulls = Pulls(monitor, self.transfers, sealer)
        self.wipes = Wipes() if monitor.settings.wipe and monitor.enforcing else None
        unsettled = max(1, require(scheduler.vllm_config, "num_prefill_lookahead_tokens"))
        self._calls = WorkerCalls(monitor.settings, executor, self.groups, unsettled)
        self._sealing: dict[str, _Sealing] = {}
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
            tokens = self._tokens_to_pull(request)
            verdict = judge_transfer(request, self._sealer, self.groups, tokens)
        reason = verdict.reason or self.transfers.rejection(request.num_prompt_tokens)
        if self._monitor.settings.require_salt and not request.cache_salt:
            reason = Reason.NO_SALT
        if self._monitor.enforcing and (reason or request.abort_immediately) and not verdict.is_own:
            request.kv_transfer_params = None
        params = self._scheduler.connector and request.kv_transfer_params
        if isinstance(params, dict) and params.get("do_remote_decode"):
            self._sealing[request.request_id] = _Sealing(prompt_of(request))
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

    def copied(self, copies: list[Any]) -> None:
        sources = [each.src_block_id for each in copies]
        self.blocks.copied(sources, [each.dst_block_id for each in copies])
        if self.wipes:
            self.wipes.copying.update(sources)

    def checkpointed(self, checkpoints: dict[int, dict[str, tuple[int, int]]]) -> None:
        for group, requests in checkpoints.items():
            for request_id, (_, block) in requests.items():
                self.blocks.checkpointed(self._scheduler.requests[request_id], group, block)

    def given_blocks(self, request: Any, local_tokens: int, remote_tokens: int) -> None:
        request_id = request.request_id
        if remote_tokens:
            places = []
            for group in self.groups:
                sent = group.sent(local_tokens + remote_tokens)
                places.append(range(max(sent.start, local_tokens // group.block_size), sent.stop))
            self.pulls.begin(request_id, places, sum(map(len, places)) * self._block_slots)
            self._pulled.add(request_id)
        elif request_id not in self.blocks:
            self._calls.computing(request, request_id in self._sealing)
        self.blocks.expect(request, local_tokens)

    def advancing(self, request_id: str) -> None:
        """Before vLLM frees what has left the request's windows, and its earlier states."""
        request = self._scheduler.requests.get(request_id)
        if request and request_id not in self.pulls and (gone := self.blocks.advance(request)):
            self._calls.left(request_id, gone)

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
        sealing = self._sealing.pop(request.request_id, None)
        if sealing and sealing.sections and params:
            # A step's rejected draft tokens may have reached into blocks that are not sent.
            ends = [group.end(params["remote_num_tokens"]) for group in self.groups]
            sent = [
                each._replace(blocks=each.blocks[: max(0, ends[each.group] - each.first)])
                for each in sealing.sections
            ]
            params[FIELD] = str(self._sealer.seal(request.cache_salt, sealing.prompt, params, sent))

    def check_tags(self, scheduled: bool = False) -> None:
        """With `scheduled`, a request that ends here still has its part in the next step."""
        stale = self.blocks.stale()
        touched = [each for request_id in stale for each in self._sharing_writes(request_id)]
        self._end_all([*stale, *touched], Reason.STALE_TAG)
        for request_id in stale:
            self.blocks.forget(request_id)
        if scheduled and stale and self.wipes:  # that step writes to blocks that are now free
            pool = self.blocks.pool.blocks
            self.wipes.copying.update(each for each in self.wipes.due if not pool[each].ref_cnt)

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
                self._verify(read.request, before.sections(read))
        for read in after.reads if after else ():
            if after and read.request in self._sealing:
                self._sealing[read.request].sections = after.sections(read)
        for request_id, blocks in after.changed() if after else ():
            self._end_all([request_id, *self.blocks.holders(blocks)], Reason.OVERWRITTEN)
            if self._monitor.enforcing:
                self.blocks.pool.evict_blocks(set(blocks))
        if self._scheduler.connector is not None:
            self._review_pulls(output)

    def _limit(self, blocks: int) -> int:
        """The longest prompt that the groups which keep every token have room for."""
        if not self._monitor.settings.admission:
            return 1 << 62
        context: int = self._scheduler.max_model_len
        unit: int = self._scheduler.block_size
        needed = sum(unit // group.block_size for group in self.groups if group.keeps_all)
        slots = blocks * unit // needed if needed else context
        if slots < context:
            say(f"admits prompts of {slots} tokens: the pool is below the context of {context}")
        return min(slots, context)

    def _verify(self, request_id: str, sections: list[Section]) -> None:
        if self.pulls.verify(request_id, sections):
            self._monitor.count("verified")
        else:
            self.refuse(request_id, Reason.BAD_SEAL)

    def _review_pulls(self, output: Any) -> None:
        if output.kv_connector_output:
            for request_id in self.pulls.reads_ended(output.kv_connector_output):
                request = self._scheduler.requests[request_id]
                self._calls.arrived(request, self.pulls.places(request_id))
        if decided := self.pulls.decided():
            news = output.kv_connector_output = output.kv_connector_output or KVConnectorOutput()
            news.finished_recving = decided.union(news.finished_recving or ())
        self.pulls.keep_time(self._scheduler)

    def _sharing_writes(self, request_id: str) -> list[str]:
        """Who else has a block that this request's step or pull may be writing."""
        if request_id in self.pulls:
            firsts = [places.start for places in self.pulls.places(request_id)]
        elif request := self._scheduler.requests.get(request_id):
            tokens = request.num_computed_tokens - request.num_in_flight_tokens
            firsts = [tokens // group.block_size for group in self.groups]
        else:
            return []
        return self.blocks.holders(
            block
            for group, first in zip(self.groups, firsts, strict=True)
            for block in group.ids(request_id, range(first, len(group.table(request_id))))
        )

    def _end_all(self, requests: list[str], reason: Reason) -> None:
        requests = list(dict.fromkeys(requests))
        if self._monitor.enforcing:
            for request_id in requests:
                self.blocks.restore_references(request_id)
                self.blocks.pool.evict_blocks(set(self.blocks.table(request_id)))
        for request_id in requests:
            self.refuse(request_id, reason)
