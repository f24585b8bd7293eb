"""A rank's part: it has the tensors, and reads or wipes the blocks that the scheduler names."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kvfence.guard import selftest
from kvfence.guard.digest import Digester
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import require
from kvfence.guard.sweep import Sweep
from kvfence.guard.vllm import caches
from kvfence.guard.vllm.caches import Layer, Shard, Share

START, RUN = "kvfence_start", "kvfence_run"  # the names of the calls to the workers
SWEEP_EVERY = 8  # steps whose share of the sweep is done in one call


@dataclass(frozen=True)
class Read:
    """The blocks of a transfer. For each group: the place of the first, and all from there on."""

    request: str
    groups: list[tuple[int, list[int]]]


@dataclass
class Order:
    """Carried out in the order of its fields."""

    forget: list[str] = field(default_factory=list)
    left: dict[str, list[int]] = field(default_factory=dict)  # blocks that have left a window
    wipe: list[int] = field(default_factory=list)
    sweep: bool = False
    strict: list[str] = field(default_factory=list)
    digest: list[int] = field(default_factory=list)  # blocks to watch that have no digest yet
    watch: dict[str, list[int]] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)  # last, so no change falls between the checks


@dataclass
class RankReport:
    digests: dict[str, dict[Shard, bytes]] = field(default_factory=dict)  # 8 bytes a block
    changed: dict[str, list[int]] = field(default_factory=dict)  # the blocks, by request


class Rank:
    """With no `share` it is a single node's, and reads for no seal."""

    def __init__(
        self, monitor: Monitor, layers: list[Layer], device: torch.device, share: Share | None
    ) -> None:
        self._buffers = caches.distinct_buffers(layers)
        self._digester = Digester(monitor.settings.key or secrets.token_bytes(32), device)
        shards = caches.shards_of(layers, share) if share else {}
        self.layout, blocks = caches.describe(layers, shards), self._buffers[0].items
        self._plans = {shard: self._digester.plan(regions) for shard, regions in shards.items()}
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
        for request, gone in order.left.items():
            self._leave(request, gone)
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
        for request, watched in order.watch.items():
            self._watch(request, np.array(watched, np.int64))
        report.digests = self._read(order.reads) if order.reads else {}
        return report

    def _read(self, reads: list[Read]) -> dict[str, dict[Shard, bytes]]:
        work = []
        for read in reads:
            blocks = [np.array(ids, np.int64) for _, ids in read.groups]
            work += [(plan, blocks[shard.group]) for shard, plan in self._plans.items()]
        found = iter(self._digester.start(work).result())
        return {
            read.request: {shard: next(found).astype("<u8").tobytes() for shard in self._plans}
            for read in reads
        }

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
            self._let_go(blocks)

    def _leave(self, request: str, gone: list[int]) -> None:
        if (blocks := self._watched.get(request)) is not None:
            leaving = np.isin(blocks, gone)
            self._watched[request] = blocks[~leaving]
            self._let_go(blocks[leaving])

    def _let_go(self, blocks: np.ndarray) -> None:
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


def _rank(monitor: Monitor, runner: Any) -> Rank:
    config, share = runner.vllm_config, None
    name = "kernel_block_sizes" if hasattr(runner, "kernel_block_sizes") else "_kernel_block_sizes"
    cache, kernel_sizes = require(runner, "kv_cache_config"), require(runner, name)
    if hasattr(runner, "kv_caches_by_layer"):
        layers = caches.named_layers(cache, runner.kv_caches_by_layer, kernel_sizes)
    else:
        layers = caches.layers_of(cache, runner.kv_caches, kernel_sizes)
    if config.kv_transfer_config is not None:
        ranks, heads = get_tp_group(), config.model_config.get_total_num_kv_heads()
        share = Share(ranks.rank_in_group, ranks.world_size, heads, get_pp_group().rank_in_group)
    return Rank(monitor, layers, runner.kv_caches[0].device, share)


def install(monitor: Monitor) -> None:
    def start(wrapper: Any) -> str | None:
        """Returns the shape of a block, which both halves of a pair must have."""
        monitor.counts = wrapper.global_rank == 0
        try:
            with torch.inference_mode():
                rank = _rank(monitor, wrapper.worker.model_runner)
        except Exception as error:
            monitor.fail(error)
            return None
        setattr(wrapper, RUN, monitor.hook(torch.inference_mode()(rank.run)))
        return rank.layout

    setattr(WorkerWrapperBase, START, start)
