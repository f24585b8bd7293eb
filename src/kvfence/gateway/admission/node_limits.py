"""An upstream's nodes, and the limit that they give together."""

import asyncio
import re

from kvfence.errors import InputError
from kvfence.gateway.admission.node import (
    Json,
    NoAnswerError,
    NodeInfo,
    NodeRole,
    read_models,
    read_node,
    read_workers,
)
from kvfence.gateway.http import HttpPool
from kvfence.gateway.settings import Upstream
from kvfence.gateway.urls import parse_url

_MOST_WORKERS = 256
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
_RANK = re.compile(r"@\d+$")  # a router lists a data-parallel worker once for each rank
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
        self._pools: dict[str, HttpPool] = {}
        self.nodes: dict[HttpPool, NodeInfo] = {}  # each one's last answer
        self.listed: dict[str, Json] | None = None  # the URL's /v1/models
        self.lists_nothing = False  # it has no such route
        self.limit: int | None = None  # known to hold for every node
        self.total: int | None = None  # for prompt and reply together, if the halves differ in it
        self.single_node = False
        self.problem = "the upstream has not been asked yet"

    @property
    def ceiling(self) -> int | None:
        """The least that any node has reported, even if others have not."""
        limits = [node.limit for node in self.nodes.values()]
        return min(limits if self.limit is None else [*limits, self.limit], default=None)

    async def refresh(self) -> None:
        given = self._upstream.nodes
        if given:
            await asyncio.gather(self._list_models(), self._ask(list(given)))
            return
        try:
            await self._list_models()
            workers = await read_workers(self._pool)
            if workers is None:
                await self._ask_url()
            else:
                await self._ask_workers(workers)
        except NoAnswerError as error:
            self.problem = f"the URL gave {error}"

    def close(self) -> None:
        for pool in self._pools.values():
            pool.retire()
        self._pools = {}

    async def _list_models(self) -> None:
        try:
            listed = await read_models(self._pool)
        except NoAnswerError:
            return
        self.lists_nothing = listed is None
        self.listed = listed

    async def _ask_url(self) -> None:
        node = await read_node(self._pool, self.listed or {})
        self._keep([])
        self.total = None
        self.nodes = {self._pool: node} if node else {}
        self.single_node = node is not None and node.role is NodeRole.SINGLE
        self.limit = node.limit if node and node.role in (NodeRole.SINGLE, NodeRole.BOTH) else None
        self.problem = (
            f"the URL is a lone {node.role} node"
            if node
            else "the URL is not an engine, and an advertised context is not a limit"
        )

    async def _ask_workers(self, workers: list[str]) -> None:
        self.single_node = False
        urls = list(dict.fromkeys(_RANK.sub("", url) for url in workers))
        near = [url for url in urls if same_host(self._upstream.url, url)][:_MOST_WORKERS]
        # These may count tokens and lower a configured limit. They do not set one, because a
        # smaller worker may join at any time.
        await self._ask(near, whole=False)

    def _keep(self, urls: list[str]) -> None:
        for url in self._pools.keys() - set(urls):
            self._pools.pop(url).retire()
        for url in set(urls) - self._pools.keys():
            self._pools[url] = HttpPool(url, key=self._key, ca_file=self._upstream.ca_file)
        self.nodes = {p: n for p, n in self.nodes.items() if p in self._pools.values()}

    async def _ask(self, urls: list[str], *, whole: bool = True) -> None:
        self._keep(urls)
        problems = await asyncio.gather(*(self._ask_node(*each) for each in enumerate(urls)))
        roles = {node.role for node in self.nodes.values()}
        self.total = _uneven_total(list(self.nodes.values()))
        if not whole:
            self.limit, self.problem = None, "the URL is a router"
        elif problem := next(filter(None, problems), None):
            self.problem = problem  # the limit stays, as that node may come back as it was
        elif lack := _lacking(roles, len(self.nodes)):
            self.limit, self.problem = None, f"the nodes include no {lack}"
        else:
            self.limit = min(node.limit for node in self.nodes.values())
        # `nodes` may name the URL itself.
        itself = [url.rstrip("/") for url in urls] == [self._upstream.url.rstrip("/")]
        self.single_node = itself and roles == {NodeRole.SINGLE}

    async def _ask_node(self, index: int, url: str) -> str | None:
        """Record the node's answer, or return what is wrong."""
        pool = self._pools[url]
        try:
            node = await read_node(pool, await read_models(pool) or {})
        except NoAnswerError as error:
            return f"`nodes[{index}]` gave {error}"
        if node is None:
            return f"`nodes[{index}]` does not report a limit"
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
