"""An upstream's nodes, and the limit that they give together."""

import asyncio
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from kvfence.errors import InputError
from kvfence.gateway.admission.node import (
    DownError,
    Json,
    NoAnswerError,
    NodeInfo,
    NodeRole,
    read_models,
    read_node,
    read_workers,
)
from kvfence.gateway.http import HttpPool
from kvfence.gateway.http.resolver import machines
from kvfence.gateway.settings import Upstream
from kvfence.gateway.urls import parse_url

Node = tuple[str, str | None]  # a URL, and which of its host's addresses

_MOST_WORKERS = 256
_MISSES = 2  # in a row, before a server that takes connections counts as down
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+/?", re.ASCII)


def same_host(router: str, worker: str) -> bool:
    """Whether `worker` is a bare address on the router's host, and no less protected."""
    if not _PLAIN_URL.fullmatch(worker):
        return False
    try:
        ours, theirs = parse_url("url", router), parse_url("a worker", worker)
    except InputError:
        return False
    hosts = {ours.host, theirs.host}
    return theirs.scheme in (ours.scheme, "https") and (len(hosts) == 1 or hosts <= _LOOPBACK)


class NodeLimits:
    def __init__(self, upstream: Upstream, pool: HttpPool, key: str | None) -> None:
        self._upstream = upstream
        self._pool = pool
        self._key = key
        self._pools: dict[Node, HttpPool] = {}
        self._addresses: dict[str, list[str]] = {}  # of each URL in `nodes`, when last found
        self._misses: Counter[HttpPool] = Counter()
        self._no_healthy_worker = False  # by the router's own word
        self.silent = 0  # nodes that gave no limit when last asked
        self.nodes: dict[HttpPool, NodeInfo] = {}  # each one's last answer
        self.listed: dict[str, Json] | None = None  # the URL's /v1/models
        self.lists_nothing = False  # it has no such route
        self.limit: int | None = None  # known to hold for every node
        self.total: int | None = None  # for prompt and reply together, if the halves differ in it
        self.single_node = False
        self.problem = "the upstream has not been asked yet"
        self.needs_setting = False  # it answers, but as nothing that has a limit to give

    @property
    def ceiling(self) -> int | None:
        """The least that any node has reported, even if others have not."""
        limits = [node.limit for node in self.nodes.values()]
        return min(limits if self.limit is None else [*limits, self.limit], default=None)

    @property
    def down(self) -> bool:
        return self.is_down(self._pool) or self._no_healthy_worker

    @property
    def unsure(self) -> bool:
        """Whether something failed to answer, and so should be asked again soon."""
        return bool(self.silent or self._misses[self._pool])

    def is_down(self, pool: HttpPool) -> bool:
        return pool.down or self._misses[pool] >= _MISSES

    def ceiling_of(self, model: str) -> int | None:
        """Nodes of other models do not count, if this one has a whole deployment of its own."""
        nodes = self.nodes.values()
        own = [node for node in nodes if model in node.models or not node.models]
        listed = any(model in node.models for node in own)
        if not listed or len(own) == len(nodes) or _lacking({n.role for n in own}, len(own)):
            return self.ceiling
        return min(node.limit for node in own)

    async def refresh(self) -> None:
        if self._upstream.nodes:
            await asyncio.gather(self._list_models(), self._ask_given())
            return
        try:
            await self._list_models()
            workers = await self._read_workers()
            if workers is None:
                await self._ask_url()
            else:
                await self._ask_workers(list(workers))
        except NoAnswerError as error:
            self.problem = f"the URL gave {error}"

    def close(self) -> None:
        for pool in self._pools.values():
            pool.retire()
        self._pools = {}

    async def _list_models(self) -> None:
        try:
            listed = await read_models(self._pool)
        except NoAnswerError as error:
            self._note(self._pool, error)
            return
        self._note(self._pool, None)
        self.lists_nothing = listed is None
        self.listed = listed

    def _note(self, pool: HttpPool, error: NoAnswerError | None) -> None:
        # A refused connection speaks for itself, and must stop doing so once one is taken.
        missed = isinstance(error, DownError) and not pool.down
        self._misses[pool] = self._misses[pool] + 1 if missed else 0

    async def _ask_url(self) -> None:
        node = await read_node(self._pool, self.listed or {})
        self._keep([])
        self.silent = 0
        self.total = None
        self.nodes = {self._pool: node} if node else {}
        self.single_node = node is not None and node.role is NodeRole.SINGLE
        self.limit = node.limit if node and node.role in (NodeRole.SINGLE, NodeRole.BOTH) else None
        self.needs_setting = self.limit is None and bool(node or self.listed)
        self.problem = (
            f"the URL is a lone {node.role} node"
            if node
            else "the URL is not an engine, and an advertised context is not a limit"
        )

    async def _ask_workers(self, urls: list[str]) -> None:
        near = [url for url in urls if same_host(self._upstream.url, url)][:_MOST_WORKERS]
        # These may count tokens and lower a configured limit. They do not set one, because a
        # smaller worker may join at any time.
        self.single_node = False
        await self._ask({(url, None): "a worker" for url in near})
        self.limit, self.problem = None, "the URL is a router"
        self.needs_setting = True

    async def _ask_given(self) -> None:
        given, was_silent = self._upstream.nodes, self.silent or self._no_healthy_worker
        # Asked first, so that a node which comes up in between has answered.
        in_use = await self._workers_in_use() if was_silent else 0
        await asyncio.gather(*map(self._look_up, given))
        names: dict[Node, str] = {}
        for index, url in enumerate(given):
            for address in self._addresses.get(url) or (None,):
                names[url, address] = f"`nodes[{index}]`"
        problems = await self._ask(names)
        unseen = {pool: why for pool, why in problems.items() if pool not in self.nodes}
        if unseen and not was_silent:
            in_use = await self._workers_in_use()
        roles = {node.role for node in self.nodes.values()}
        lack = _lacking(roles, len(self.nodes))
        self.needs_setting = bool(lack and not problems)
        # A node that has never answered is left out only while it can be taking no requests.
        alive = [why for pool, why in unseen.items() if not self.is_down(pool)]
        if unseen and in_use > len(self.nodes):
            self.limit = None
            self.problem = f"{next(iter(unseen.values()))}, yet the router has it in use"
        elif alive or (lack and unseen):
            self.problem = next(iter(alive or unseen.values()))
        elif lack:
            self.limit, self.problem = None, f"the nodes include no {lack}"
        elif self.limit is None or not problems:  # a silent node may come back as it was
            self.limit = min(node.limit for node in self.nodes.values())
        # `nodes` may name the URL itself.
        itself = [url.rstrip("/") for url in given] == [self._upstream.url.rstrip("/")]
        self.single_node = itself and roles == {NodeRole.SINGLE}

    async def _read_workers(self) -> dict[str, bool | None] | None:
        workers = await read_workers(self._pool)
        self._no_healthy_worker = set((workers or {}).values()) == {False}
        return workers

    async def _workers_in_use(self) -> int:
        try:
            return sum(map(bool, (await self._read_workers() or {}).values()))
        except NoAnswerError:
            return 0

    async def _look_up(self, url: str) -> None:
        with suppress(OSError):
            host = str(parse_url("a node", url).raw_host)
            self._addresses[url] = (await machines(host))[:_MOST_WORKERS]

    def _keep(self, nodes: Collection[Node]) -> None:
        for node in self._pools.keys() - nodes:
            pool = self._pools.pop(node)
            pool.retire()
            del self._misses[pool]
        for url, address in nodes - self._pools.keys():
            self._pools[url, address] = HttpPool(
                url, key=self._key, ca_file=self._upstream.ca_file, address=address
            )
        self.nodes = {p: n for p, n in self.nodes.items() if p in self._pools.values()}

    async def _ask(self, names: dict[Node, str]) -> dict[HttpPool, str]:
        """Record each node's answer, and return what is wrong with those that gave none."""
        self._keep(names)
        pools = [self._pools[node] for node in names]
        whys = await asyncio.gather(*map(self._ask_node, pools, names.values()))
        problems = {pool: why for pool, why in zip(pools, whys, strict=True) if why}
        self.silent = len(problems)
        self.total = _uneven_total(list(self.nodes.values()))
        return problems

    async def _ask_node(self, pool: HttpPool, name: str) -> str | None:
        try:
            node = await read_node(pool, await read_models(pool) or {})
        except NoAnswerError as error:
            self._note(pool, error)
            return f"{name} gave {error}"
        self._note(pool, None)
        if node is None:
            return f"{name} does not report a limit"
        self.nodes[pool] = node
        if self.limit is not None:
            self.limit = min(self.limit, node.limit)  # without waiting for slower nodes
        return None


def _uneven_total(nodes: list[NodeInfo]) -> int | None:
    """Prefill's, if a decode node takes more: it would wait for a request that prefill refused."""
    least = min((n.total for n in nodes if n.total and n.role is NodeRole.PREFILL), default=None)
    decodes = (node for node in nodes if node.role is NodeRole.DECODE)
    return least if least and any(not n.total or n.total > least for n in decodes) else None


def _lacking(roles: set[NodeRole], count: int) -> str | None:
    if NodeRole.PREFILL in roles and NodeRole.DECODE not in roles:
        return "decode node"
    if NodeRole.DECODE in roles and NodeRole.PREFILL not in roles:
        return "prefill node"
    if NodeRole.EITHER in roles and count < 2:
        return "second half of the pair"
    return None if roles else "engine"
