"""A rank's part: it has the tensors, and reads or wipes the blocks that the scheduler names."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvfence.guard import selftest
from kvfence.guard.digest import Buffer, Digester
from kvfence.guard.errors import GuardError
from kvfence.guard.monitor import Monitor
from kvfence.guard.sweep import Sweep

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
        if len({each.device for each in caches}) != 1 or not all(map(torch.numel, caches)):
            raise GuardError("the KV buffers are empty, or are not on one device")
        key = monitor.settings.key or secrets.token_bytes(32)
        # A backend may split each block into several of its own.
        self._buffers = [Buffer.of(each.unflatten(0, (blocks, -1))) for each in caches]
        self.layout = ",".join(str(each.item_bytes) for each in self._buffers)
        self._digester = Digester(key, caches[0].device)
        self._sweep = Sweep(self._digester, self._buffers, monitor.settings.sweep_bytes)
        # A shared prefix is digested once, and is held to that ever after.
        self._digests = np.zeros(blocks, np.uint64)
        self._has_baseline = np.zeros(blocks, bool)  # in the sweep, since it was last digested
        self._watched: dict[str, np.ndarray] = {}
        self._watchers = np.zeros(blocks, np.int64)
        selftest.check_digests(self._digester, self._buffers)

    def run(self, order: Order) -> RankReport:
        report, device = RankReport(), self._digester.device
        for request in order.forget:
            self._forget(request)
        if order.wipe:
            self._digester.wipe(self._buffers, np.array(order.wipe))
            if device.type != "cpu":  # a pull into these blocks is not on this stream
                torch.get_device_module(device).current_stream(device).synchronize()
        if order.sweep:
            report.changed |= self._victims(self._sweep.step(SWEEP_EVERY).result())
        if strict := [self._watched[each] for each in order.strict if each in self._watched]:
            changed = self._sweep.check(np.unique(np.concatenate(strict))).result()
            report.changed |= self._victims(changed)
        if order.digest:
            blocks = np.array(order.digest)
            self._digests[blocks] = self._digester.start([(self._sweep.plan, blocks)]).result()[0]
            self._has_baseline[blocks] = False
        for read in order.reads:
            blocks = np.array(read.blocks, np.int64)
            self._watch(read.request, blocks[: read.watched])
            if len(wanted := blocks[read.first - read.start :]):
                report.digests[read.request] = self._digests[wanted].astype("<u8").tobytes()
        return report

    def _watch(self, request: str, blocks: np.ndarray) -> None:
        self._forget(request)
        if len(blocks):
            self._sweep.resume(blocks[self._has_baseline[blocks]])
            self._has_baseline[blocks[self._watchers[blocks] == 0]] = True
            self._sweep.watch(blocks, self._digests[blocks])
            self._watched[request] = blocks
            self._watchers[blocks] += 1

    def _forget(self, request: str) -> None:
        if (blocks := self._watched.pop(request, None)) is not None:
            self._watchers[blocks] -= 1
            self._sweep.forget(blocks[self._watchers[blocks] == 0])

    def _victims(self, changed: np.ndarray) -> dict[str, list[int]]:
        """Each request with one of these blocks, and all of its blocks that have changed."""
        victims = {}
        for request, blocks in self._watched.items() if len(changed) else ():
            if len(known := np.intersect1d(blocks, changed)):
                victims[request] = np.union1d(known, self._sweep.check(blocks).result()).tolist()
        for request in victims:
            self._forget(request)
        return victims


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
        return rank.layout

    setattr(WorkerWrapperBase, START, start)
