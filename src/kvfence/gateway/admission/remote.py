"""Counting with an engine's own tokenize route."""

import asyncio
from dataclasses import dataclass

import msgspec
from packaging.version import Version

from kvfence.gateway.admission import sizes
from kvfence.gateway.admission.node import Json, NodeInfo
from kvfence.gateway.admission.node_limits import NodeLimits
from kvfence.gateway.admission.prompts import ChatPrompt, UncountableError
from kvfence.gateway.http import HttpPool, UpstreamError

_SECONDS = 20
_ASK_AGAIN_SECONDS = 5
_REPLY_BYTES = 64 << 20
_PATHS = ("/tokenize", "/v1/tokenize")
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_WORDS = 32
_FILLER = "The fox ran. " * _WORDS
_SHORT = [{"role": "user", "content": "Hello"}]
_TOOL = {"name": "look", "description": _FILLER, "parameters": {"type": "object", "properties": {}}}
_READS_TOOLS = {"sglang": Version("0.5.19"), "vllm": Version("0.33.0")}
_TOOL_PREAMBLE = 1024  # a template's instructions for calling tools

SAMPLE = ChatPrompt(_SHORT, [{"type": "function", "function": _TOOL}])


class _Reply(msgspec.Struct):
    tokens: list[int] | None = None


class _Count(msgspec.Struct):
    count: int | None = None


class _Rendered(msgspec.Struct):
    prompt: str


class _AbsentError(UncountableError):
    pass


class CounterDownError(UncountableError):
    """The server that counts is down or overloaded, so the same prompt may be counted later."""


class NoRouteError(UncountableError):
    """The upstream has nothing that counts, as against something that failed to."""


@dataclass(frozen=True)
class _Tokenize:
    """One server's route, and what it was seen to take notice of."""

    path: str
    messages: bool = False
    tools: bool = False


class RemoteCounter:
    at_once = 8

    def __init__(self, pool: HttpPool, known: NodeLimits) -> None:
        self._pool = pool
        self._known = known
        self._routes: dict[HttpPool, tuple[NodeInfo | None, _Tokenize]] = {}
        self._no_route_until: dict[HttpPool, float] = {}
        self._turn = 0

    async def count(self, model: str | None, prompt: str | ChatPrompt) -> int:
        """Ask the nodes in turn, or else the URL, and try a second if the first fails."""
        nodes = self._known.nodes
        pools = [pool for pool, node in nodes.items() if model in node.models]
        # A name that no node lists says nothing about which tokenizer is meant.
        if not pools and len({frozenset(node.models) for node in nodes.values()}) == 1:
            pools = list(nodes)
        pools = [pool for pool in pools if not self._known.is_down(pool)] or pools or [self._pool]
        self._turn += 1
        turn = self._turn
        try:
            return await self._count(pools[turn % len(pools)], model, prompt)
        except UncountableError:
            if len(pools) == 1:
                raise
        return await self._count(pools[(turn + 1) % len(pools)], model, prompt)

    async def _count(self, pool: HttpPool, model: str | None, prompt: str | ChatPrompt) -> int:
        node = self._known.nodes.get(pool)
        if node and node.engine == "llamacpp":
            return await _llamacpp(pool, model, prompt)
        route = await self._route(pool, node, model)
        if isinstance(prompt, str):
            return await _ask(pool, route.path, _text_body(model, prompt))
        if not route.messages:
            raise UncountableError("the upstream's tokenize route does not read messages")
        count = await _ask(pool, route.path, prompt.body(model))
        if prompt.tools and not route.tools:
            count += sizes.of_tools(prompt.tools) + _TOOL_PREAMBLE
        return count

    async def _route(self, pool: HttpPool, node: NodeInfo | None, model: str | None) -> _Tokenize:
        known = self._routes.get(pool)
        if known and _release(known[0]) == _release(node):
            return known[1]
        now = asyncio.get_running_loop().time()
        lacking = self._no_route_until = {p: t for p, t in self._no_route_until.items() if t > now}
        for path in () if pool in lacking else _PATHS:
            try:
                route = await _try_route(pool, node, model, path)
            except _AbsentError:
                continue
            if route.messages:  # otherwise it may have failed by chance: try again next time
                live = {self._pool, *self._known.nodes}
                self._routes = {p: r for p, r in self._routes.items() if p in live}
                self._routes[pool] = node, route
            return route
        self._no_route_until.setdefault(pool, now + _ASK_AGAIN_SECONDS)
        raise NoRouteError("the gateway has no `tokenizer`, and found no tokenize route")


def _release(node: NodeInfo | None) -> object:
    return node and (node.engine, node.version)


def _text_body(model: str | None, text: str) -> Json:
    return {"prompt": text} if model is None else {"model": model, "prompt": text}


async def _try_route(
    pool: HttpPool, node: NodeInfo | None, model: str | None, path: str
) -> _Tokenize:
    """A server can ignore a field and still answer, so see that longer input counts for more."""
    if await _ask(pool, path, _text_body(model, _FILLER)) < _WORDS:
        raise _AbsentError
    try:
        short = await _ask(pool, path, ChatPrompt(_SHORT).body(model))
        long = await _ask(
            pool, path, ChatPrompt([{"role": "user", "content": _FILLER}]).body(model)
        )
    except UncountableError as error:
        if isinstance(error, CounterDownError):  # this raises unless only messages fail
            await _ask(pool, path, _text_body(model, _FILLER))
        return _Tokenize(path)
    # These run their chat code here: tools count for nothing only if the template drops them.
    tools = bool(node and node.version and node.version >= _READS_TOOLS[node.engine])
    try:
        tools = tools or await _ask(pool, path, SAMPLE.body(model)) >= short + _WORDS
    except UncountableError:
        tools = False
    return _Tokenize(path, long >= short + _WORDS, tools)


async def _post(pool: HttpPool, path: str, body: Json) -> bytes:
    try:
        reply = await pool.fetch(
            "POST", path, msgspec.json.encode(body), timeout=_SECONDS, limit=_REPLY_BYTES
        )
    except UpstreamError:
        raise CounterDownError("the upstream's tokenize route did not answer") from None
    if reply.status != 200:
        kind = _AbsentError if reply.status in (400, 404, 405, 501) else UncountableError
        if reply.status in (408, 429, 500, 502, 503, 504):
            kind = CounterDownError
        raise kind(f"the upstream's tokenize route gave HTTP {reply.status}")
    return reply.body


async def _ask(pool: HttpPool, path: str, body: Json) -> int:
    reply = await _post(pool, path, body)
    try:
        count = msgspec.json.decode(reply, type=_Count).count
        if count is None:
            count = len(msgspec.json.decode(reply, type=_Reply).tokens or ())
    except _MALFORMED:
        count = 0
    if count <= 0:
        raise _AbsentError("the upstream's tokenize route gave no count")
    return count


async def _llamacpp(pool: HttpPool, model: str | None, prompt: str | ChatPrompt) -> int:
    if isinstance(prompt, ChatPrompt):
        reply = await _post(pool, "/apply-template", prompt.body(model))
        try:
            prompt = msgspec.json.decode(reply, type=_Rendered).prompt
        except _MALFORMED:
            raise UncountableError("the upstream did not apply its template") from None
    return await _ask(pool, "/tokenize", {"content": prompt, "add_special": True})
