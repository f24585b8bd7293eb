"""Looks for any sign that the engines behind an upstream are not those that were proved."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from kvfence.gateway.admission.node_limits import same_host
from kvfence.gateway.http.resolver import Resolver
from kvfence.gateway.proof.experiment import MAX_WORKERS
from kvfence.gateway.proof.fingerprint import (
    ABSENT,
    INFO,
    METRICS,
    MODELS,
    WORKERS,
    created,
    fingerprint,
    worker_urls,
)
from kvfence.gateway.proof.monitor import Server, is_outage
from kvfence.gateway.proof.samples import reads_to_reach
from kvfence.gateway.settings import Upstream

_REPLY_SECONDS = 5
_CENSUS_SECONDS = 3
_SECOND_LOOK_SECONDS = 0.25
_CENSUS_MISS = 1e-3  # the chance of overlooking a replica, which later costs one more proof
_HELD_MISS = 0.02  # the chance that a replica has no held connection
_MOST_HELD = 32
_MOST_NODES = 256
_ADDRESS_SECONDS = 600  # a name that rotates through its addresses has not changed
_SAME_CHANGE_SECONDS = 15
_STEADY_SECONDS = 3
_MOST_REMEMBERED = 4 * MAX_WORKERS

OnChange = Callable[[str], None]


class ServerWatch:
    """Watches one URL. Behind a balancer each path has a set of answers, one for each replica."""

    def __init__(self, server: Server, on_change: OnChange, *, node: bool) -> None:
        self.server = server
        self.counted = asyncio.Event()  # every replica has been met since the last change
        self.seconds = 1.0
        self.proved_replicas = 1
        self.workers: list[str] = []
        self._resolver = Resolver(server.host, self._note_addresses)
        self._on_change = on_change
        self._node = node  # a node's death endangers nobody: only its return does
        self._wake = asyncio.Event()
        self._known: dict[str, set[bytes]] = {}
        self._addresses: dict[str, float] = {}
        self._new_address_at = -math.inf
        self._created: dict[str, float] = {}
        self._created_is_start = False
        self._down = ""  # why
        self._unavailable = 0

    @property
    def replicas(self) -> int:
        counts = map(len, (self.server.addresses, *self._known.values()))
        return min(max(1, *counts), MAX_WORKERS)

    def look_now(self) -> None:
        self._wake.set()

    def new_peer(self, addresses: list[str]) -> None:
        """Take a pool's word. Each worker's pool learns of one change at a time of its own."""
        unknown = not self._addresses.keys() >= set(addresses)
        now = asyncio.get_running_loop().time()
        self._addresses |= dict.fromkeys(addresses, now)
        if unknown or now - self._new_address_at > _SAME_CHANGE_SECONDS:
            self._new_address()

    async def run(self) -> None:
        """Until cancelled."""
        held: list[asyncio.Task[None]] = []
        try:
            while True:
                replicas = max(self.replicas, self.proved_replicas)
                wanted = min(reads_to_reach(replicas, _HELD_MISS), _MOST_HELD)
                while len(held) < wanted:
                    held.append(asyncio.create_task(self.server.hold(self._lost)))
                while len(held) > wanted:
                    held.pop().cancel()
                self._wake.clear()
                self.server.on_return = self._new_address
                await self._resolve()
                await (self._compare() if self.counted.is_set() else self._census())
                hurry = self._unavailable == 1
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SECOND_LOOK_SECONDS if hurry else self.seconds):
                        await self._wake.wait()
        finally:
            for task in held:
                task.cancel()

    def _changed(self, why: str) -> None:
        self.counted.clear()
        self._wake.set()
        self._on_change(why)

    def _lost(self) -> None:
        self._down = ""
        self._went_down("a connection to it was closed")

    def _went_down(self, why: str) -> None:
        if why != self._down:
            self._down = why
            self._wake.set()
            if not self._node:
                self._changed(why)

    async def _compare(self) -> None:
        for path, value in (await self._look(self._known)).items():
            if value not in self._known.setdefault(path, set()):
                self._known[path].add(value)
                self._changed(f"its answer to {path} is new")
                return

    async def _census(self) -> None:
        """Ask until no new replica turns up, so that a known one is not taken for new later."""
        found: defaultdict[str, set[bytes]] = defaultdict(set)
        quiet, replicas, whole = 0, 1, False
        with suppress(TimeoutError):
            async with asyncio.timeout(_CENSUS_SECONDS):
                while not whole and (seen := await self._look(found)):
                    quiet = quiet + 1 if all(v in found[p] for p, v in seen.items()) else 0
                    for path, value in seen.items():
                        found[path].add(value)
                    replicas = min(max(map(len, found.values())), MAX_WORKERS)
                    whole = quiet >= reads_to_reach(replicas + 1, _CENSUS_MISS)
        for path, values in found.items():
            before = self._known.get(path, set())
            keep = not whole and len(before) < _MOST_REMEMBERED
            self._known[path] = values | before if keep else values
        self.counted.set()

    async def _look(self, known: dict[str, set[bytes]]) -> dict[str, bytes]:
        """The fingerprint of each path that answers. One known to be absent is not asked."""
        try:
            status, models = await self.server.get(MODELS, _REPLY_SECONDS)
        except OSError as error:
            if is_outage(error):
                self._went_down("it refused or reset a connection")
            return {}
        # A proxy answers for a dead engine. One 503 may only be a full queue.
        self._unavailable = self._unavailable + 1 if status >= 500 else 0
        if status == 502 or self._unavailable > 1:
            self._went_down("it answers with a server error")
        if status >= 500:
            return {}
        if self._down:
            self._down = ""
            self._changed("it is back after an outage")
        replies = {MODELS: (status, models)}
        for path in (INFO, WORKERS, *([METRICS] if b'"vllm"' in models else [])):
            if known.get(path) != {ABSENT}:
                with suppress(OSError):
                    replies[path] = await self.server.get(path, _REPLY_SECONDS)
        if status == 200:
            self._compare_created(created(models))
        if (listed := replies.get(WORKERS)) and listed[0] == 200:
            self.workers = worker_urls(listed[1])
        return {
            path: fingerprint(path, body) if code == 200 else ABSENT
            for path, (code, body) in replies.items()
            if code in (200, 401, 403, 404, 405, 501)
        }

    def _compare_created(self, value: str) -> None:
        """It is a start time if one value is seen some seconds apart."""
        now, first_seen = asyncio.get_running_loop().time(), self._created
        if value in first_seen:
            self._created_is_start |= now - first_seen[value] > _STEADY_SECONDS
            return
        first_seen[value] = now
        if len(first_seen) > _MOST_REMEMBERED:
            del first_seen[next(iter(first_seen))]
        if self._created_is_start and self.counted.is_set():
            self._created_is_start = False  # the new engine may give the time now
            self._changed("its models have a new start time")

    async def _resolve(self) -> None:
        self._resolver.expire()
        with suppress(OSError):
            await self._resolver.addresses()
        self._note_addresses()

    def _note_addresses(self) -> None:
        self.server.addresses = addresses = self._resolver.known
        now, before = asyncio.get_running_loop().time(), self._addresses
        recent = {address: at for address, at in before.items() if now - at < _ADDRESS_SECONDS}
        self._addresses = recent | dict.fromkeys(addresses, now)
        if before and not before.keys() >= set(addresses):
            self._new_address()

    def _new_address(self) -> None:
        self._new_address_at = asyncio.get_running_loop().time()
        self._changed("it answers at a new address")


class UpstreamWatch:
    """Watches an upstream's URL and its nodes, since a router outlives the engines behind it."""

    def __init__(self, upstream: Upstream, key: str | None, on_change: OnChange) -> None:
        self.upstream = upstream
        self._key = key
        self._on_change = on_change
        self.front = ServerWatch(self._server(upstream.url), on_change, node=False)

    def configure(self, upstream: Upstream) -> None:
        self.upstream, self.front.server = upstream, self._server(upstream.url)

    async def run(self) -> None:
        """Until cancelled."""
        front = self.front
        watches: dict[str, tuple[ServerWatch, asyncio.Task[None]]] = {}
        try:
            while True:
                url, seconds = self.upstream.url, self.upstream.watch_seconds
                near = [worker for worker in front.workers if same_host(url, worker)]
                urls = {url, *(self.upstream.nodes or near[:_MOST_NODES])} if seconds else set()
                for gone in watches.keys() - urls:
                    watches.pop(gone)[1].cancel()
                for new in urls - watches.keys():
                    watch = front if new == url else self._node(new)
                    watches[new] = watch, asyncio.create_task(watch.run())
                for watch, _ in watches.values():
                    watch.seconds = seconds
                await asyncio.sleep(1)
        finally:
            for _, task in watches.values():
                task.cancel()

    async def counted(self) -> None:
        """Wait until the watch knows which engines a proof would be about."""
        if self.upstream.watch_seconds:
            await self.front.counted.wait()

    def _node(self, url: str) -> ServerWatch:
        return ServerWatch(
            self._server(url), lambda why: self._on_change(f"a node changed: {why}"), node=True
        )

    def _server(self, url: str) -> Server:
        return Server(url, self._key, self.upstream.ca_file)
