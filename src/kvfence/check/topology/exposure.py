"""Follows requests from outside, through routers and proxies, to the engines."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from kvfence.check.facts import Doubt, Exposure, Node, Program
from kvfence.check.topology.links import Links

MAX_HOPS_NAMED = 8

_KEY_FLAGS = (
    "api_key",
    "tenant_api_key",
    "VLLM_API_KEY",
    "api_key_validation_urls",
    "API_KEY_VALIDATION_URLS",
)
_ASK_FOR_KEY = (Program.SGLANG_ROUTER, Program.SMG)


def mark_exposed(links: Links, relays: Sequence[Node]) -> None:
    """Give each engine that outsiders may reach through `relays` the worst such path."""
    pending = deque((node, Exposure(node.published)) for node in relays if node.published)
    seen: set[tuple[int, bool, Doubt | None]] = set()
    while pending:
        relay, path = pending.popleft()
        path = _through(relay, path)
        for link in links.of(relay):
            onward = path if link.sure else replace(path, doubt=Doubt.UNRESOLVED)
            if (state := (id(link.targets), onward.keyed, onward.doubt)) in seen:
                continue
            seen.add(state)
            pending += ((node, onward) for node in links.relays(link))
            for node in (node for node in link.targets if node.is_engine):
                node.exposure = min(node.exposure or onward, onward, key=_safety)


def _through(relay: Node, path: Exposure) -> Exposure:
    keys = [relay.flags.get(name) or relay.env.get(name) for name in _KEY_FLAGS]
    has_key = any(key and key.value for key in keys)
    keyed = has_key and relay.program in _ASK_FOR_KEY
    doubt = None
    if relay.is_unknown:
        doubt = Doubt.UNKNOWN_PROXY
    elif has_key and not keyed:
        doubt = Doubt.WORKER_KEY
    elif not relay.all_flags:
        doubt = Doubt.UNKNOWN_KEY
    hops = (*path.hops, relay.name)[:MAX_HOPS_NAMED]
    return Exposure(path.entry, hops, path.keyed or keyed, path.doubt or doubt)


def _safety(path: Exposure) -> tuple[bool, bool, bool]:
    return path.keyed, path.doubt is Doubt.UNRESOLVED, path.doubt is not None
