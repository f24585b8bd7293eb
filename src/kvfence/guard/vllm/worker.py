"""A rank's part: it has the tensors, and reads or wipes the blocks that the scheduler names."""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvfence.guard import selftest
from kvfence.guard.digest import Pool
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.old_sweep import Sweep
from kvfence.guard.readback import Readback, to_device
from kvfence.guard.seal import PageSealer, Reading, as_bytes

START, RUN = "kvfence_start", "kvfence_run"  # the names of the calls to the workers
SWEEP_EVERY = 8  # steps whose share of the sweep is done in one call


@dataclass(frozen=True)
class Read:
    request: str
    blocks: list[int]
    watched: int  # how many of them, from the first, will not be written again
    first: int  # the position of the first block whose digest is wanted
    start: int = 0  # the position of the first in `blocks`


@dataclass
class Order:
    """Carried out in the order of its fields."""

    forget: list[str] = field(default_factory=list)
    wipe: list[int] = field(default_factory=list)
    sweep: bool = False
    strict: list[str] = field(default_factory=list)
    digest: list[int] = field(default_factory=list)  # blocks with no digest yet, or an old one
    reads: list[Read] = field(default_factory=list)


@dataclass
class RankReport:
    digests: dict[str, bytes] = field(default_factory=dict)
    changed: dict[str, list[int]] = field(default_factory=dict)  # the blocks, by request


class Rank:
    def __init__(self, monitor: Monitor, caches: list[torch.Tensor], blocks: int) -> None:
        if any(not isinstance(each, torch.Tensor) or len(each) % blocks for each in caches):
            raise GuardError("this cache layout is not covered: its tensors are not by block")
        key = monitor.settings.key or secrets.token_bytes(32)
        # A backend may split each block into several of its own.
        self.pool = Pool([each.unflatten(0, (blocks, -1)) for each in caches], key)
        self._sealer = PageSealer(self.pool, key)
        self._sweep = Sweep(self._sealer, monitor.settings.sweep_bytes * SWEEP_EVERY)
        self._readback = Readback()
        # As [buffer, block]. A shared prefix is digested once, and is held to that ever after.
        self._digests = torch.zeros(
            (len(caches), blocks), dtype=torch.int64, device=self.pool.device
        )
        selftest.check_seals(self._sealer)

    def run(self, order: Order) -> RankReport:
        report, readback = RankReport(), self._readback
        changed: list[Any] = []
        for request in order.forget:
            self._sweep.forget(request)
        if order.wipe:
            rows = to_device(order.wipe, self.pool.device)
            self.pool.wipe(rows)
            readback.later(rows[:1], id)  # wait: a pull into these blocks is not on this stream
        if order.sweep:
            self._sweep.step(readback, changed.append)
        self._sweep.everything(order.strict, readback, changed.append)
        if order.digest:
            rows = to_device(order.digest, self.pool.device)
            self._digests.index_copy_(1, rows, self.pool.digest(rows))
        for read in order.reads:
            reading = self._reading(read)
            self._sweep.watch(read.request, reading)
            if len(wanted := reading.digests[read.first - read.start :]):
                readback.later(wanted, partial(_keep, report, read.request))
        readback.flush()
        for request in set(changed):
            report.changed[request] = self._changed_blocks(request)
        return report

    def _reading(self, read: Read) -> Reading:
        rows = to_device(read.blocks, self.pool.device)
        matrix = self._digests.index_select(1, rows)
        marks = self._sealer.marks(matrix[:, : read.watched])
        return Reading(rows[: read.watched], matrix.sum(0), marks)

    def _changed_blocks(self, request: str) -> list[int]:
        if (old := self._sweep.forget(request)) is None:
            return []
        differs = self._sealer.read(old.rows).digests != old.digests[: len(old.rows)]
        blocks: list[int] = old.rows[differs].tolist()
        return blocks


def _keep(report: RankReport, request: str, digests: torch.Tensor) -> None:
    report.digests[request] = as_bytes(digests)


def install(monitor: Monitor) -> None:
    def start(wrapper: Any, blocks: int) -> str | None:
        """Returns the shape of a block, which both halves of a pair must have."""
        monitor.counts = wrapper.global_rank == 0
        try:
            with torch.inference_mode():
                rank = Rank(monitor, wrapper.worker.model_runner.kv_caches, blocks)
        except Exception as error:
            monitor.fail(error)
            return None
        setattr(wrapper, RUN, monitor.hook(torch.inference_mode()(rank.run)))
        return rank.pool.layout

    setattr(WorkerWrapperBase, START, start)
