"""What `gateway init` expects of each route, from what the upstream says of itself.

It sends no prompt, so it proves nothing: the gateway's proof decides.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import Version

from kvfence.catalog import engines
from kvfence.gateway.admission.node import (
    NoAnswerError,
    NodeInfo,
    NodeRole,
    read_models,
    read_node,
    read_workers,
)
from kvfence.gateway.admission.node_limits import same_host
from kvfence.gateway.http import HttpPool, UpstreamError
from kvfence.wire.messages import Route

_SECONDS = 5
_ROUTES = (Route.COMPLETIONS, Route.CHAT, Route.RESPONSES, Route.MESSAGES, Route.EMBEDDINGS)
_GAUGE = b'kvfence_guard_check{check="salt_header"} 1'
_CHECK = (
    "install kvfence on every SGLang node and start it with KVFENCE_GUARD=enforce and "
    "KVFENCE_GUARD_CHECKS=salt_header (KVFENCE_GUARD_SALT_HEADER=1 if it is already guarded)"
)
_SMG_OWNER = "self_hosted"  # of each model that smg lists
_MARKER = 'set isolation = "marker"'
_MEDIA = "images and other media can be refused until you set media_tokens in [[upstream]]."
_UNASKED = [
    "each route opens once the gateway has proved that it keeps the salt.",
    f"behind sglang-router, chat and responses stay closed until you {_CHECK}.",
]
_DYNAMO = [
    "this is Dynamo's front end, which gives no safe limit and counts no tokens. "
    "It needs max_input_tokens and tokenizer in [[upstream]].",
    'completions and chat should open. Responses and messages need salt_header = "x-tenant-id".',
]


@dataclass(frozen=True)
class Found:
    nodes: list[NodeInfo]
    routed: bool
    smg: bool
    takes_header: bool  # every node does
    absent: frozenset[Route]
    absent_on_nodes: frozenset[Route]  # a router answers for routes that its nodes lack


def forecast(url: str | None, nodes: Sequence[str] = ()) -> list[str]:
    """Lines for the operator. With no URL, nothing is asked."""
    found = asyncio.run(_ask(url, nodes)) if url else None
    if found is None:
        if url and asyncio.run(_is_dynamo(url)):
            return [*_DYNAMO, _MEDIA]
        unknown = ["no engine described itself, so its routes are unknown."] if url else []
        return [*unknown, *_UNASKED, _MEDIA]
    by_cause: dict[str | None, list[str]] = {}
    for route in _ROUTES:
        by_cause.setdefault(_why_closed(route, found), []).append(route)
    opening = ", ".join(by_cause.pop(None, ["none"]))
    closed = [
        f"expect {', '.join(names)} to stay closed: {why}." for why, names in by_cause.items()
    ]
    return [f"these routes should open, once their salts are proved: {opening}.", *closed, _MEDIA]


def _why_closed(route: Route, found: Found) -> str | None:
    names = {node.engine for node in found.nodes}
    if route in found.absent_on_nodes:
        return "the engine has no such route"
    if route in found.absent:
        return "the upstream has no such route" + ", but its nodes may" * found.routed
    if route is Route.RESPONSES and found.smg:
        return "smg refuses a request with a salt there"
    if "llamacpp" in names:
        return f"llama.cpp has no salt. To open them, {_MARKER}"
    if "sglang" not in names:
        return None
    if route is Route.EMBEDDINGS:
        return "SGLang takes no salt there. With no cache, set verify_salt = false"
    paired = any(node.role is NodeRole.PREFILL for node in found.nodes)
    if route is Route.RESPONSES and found.routed and paired:
        return "a router does not serve it for a prefill and decode pair"
    if found.takes_header:
        return None
    if found.routed and not found.smg and route in (Route.CHAT, Route.RESPONSES):
        return f"if the router is sglang-router, it drops the salt. To get past it, {_CHECK}"
    since = Version(engines.since("messages-salt"))
    if route is Route.MESSAGES and any(n.version and n.version < since for n in found.nodes):
        return f"SGLang before {since} ignores the salt there. Upgrade, or {_CHECK}"
    return None


async def _is_dynamo(url: str) -> bool:
    pool = HttpPool(url)
    try:
        return b"dynamo_frontend_" in (await pool.fetch("GET", "/metrics", timeout=_SECONDS)).body
    except UpstreamError:
        return False
    finally:
        pool.retire()


async def _ask(url: str, given: Sequence[str]) -> Found | None:
    pools = [front := HttpPool(url)]
    try:
        with suppress(NoAnswerError, UpstreamError, TimeoutError):
            async with asyncio.timeout(_SECONDS):
                workers = await read_workers(front)
                urls = given or [each for each in workers or () if same_host(url, each)]
                pools += map(HttpPool, urls)
                return await _describe(front, pools[1:] or pools, routed=workers is not None)
        return None
    finally:
        for pool in pools:
            pool.retire()


async def _describe(front: HttpPool, pools: list[HttpPool], *, routed: bool) -> Found | None:
    nodes = [await read_node(pool, await read_models(pool) or {}) for pool in pools]
    if not all(nodes):
        return None
    metrics = [await pool.fetch("GET", "/metrics", timeout=_SECONDS) for pool in pools]
    takes_header = all(_GAUGE in reply.body for reply in metrics)
    listed = await read_models(front) or {}
    smg = routed and any(model.get("owned_by") == _SMG_OWNER for model in listed.values())
    on_nodes = [await _absent(pool) for pool in pools if pool is not front] or [frozenset()]
    return Found(
        list(filter(None, nodes)),
        routed,
        smg,
        takes_header,
        await _absent(front),
        frozenset.intersection(*on_nodes),
    )


async def _absent(pool: HttpPool) -> frozenset[Route]:
    """The routes that a server lacks. One that is there answers a GET with 405."""
    replies = {route: await pool.fetch("GET", route.path, timeout=_SECONDS) for route in _ROUTES}
    absent = frozenset(route for route, reply in replies.items() if reply.status == 404)
    # A server that seems to lack both does not tell 404 from 405.
    return frozenset() if {Route.COMPLETIONS, Route.CHAT} <= absent else absent
