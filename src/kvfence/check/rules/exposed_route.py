"""Routes that answer without a key, on an engine that others can reach."""

from collections.abc import Iterator
from ipaddress import ip_address
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Doubt, Exposure, Node, Origin, Program
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.gateways import unknown_network
from kvfence.check.rules.helpers.nodes import NO_ENGINE
from kvfence.check.rules.helpers.settings import Setting, has, known_version, setting, switch
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_HARMLESS = ("/health", "/version", "/ping")
_METRICS = "/metrics"  # shows each request's cache hits, but runs nothing
_FENCE = "only `kvfence gateway` or a proxy with an allow-list of routes reach it."
_DOUBTS = {
    Doubt.UNKNOWN_KEY: (
        "The engine has no key, and it is not known whether the published router before it has.",
        "Add the router's whole command, or put `kvfence gateway` in front of it.",
    ),
    Doubt.WORKER_KEY: (
        "The published router before the engine holds a key, which it may only present to its "
        "workers and not ask of callers.",
        "Put `kvfence gateway` in front of it. If it does refuse callers with no key, waive this.",
    ),
    Doubt.UNKNOWN_PROXY: (
        "The engine has no key, and a public path leads to it through a proxy or a missing "
        "Service that kvfence cannot judge.",
        "Add the Service. If the proxy checks keys and allows only listed routes, waive this.",
    ),
    Doubt.UNRESOLVED: (
        "The engine has no key, and a public path that the inputs do not follow to its end may "
        "lead to it.",
        "Add the Services, workloads and settings that the path names.",
    ),
}


class PathDetail(TypedDict):
    path: list[str]


class OpenRoutesEvidence(TypedDict):
    routes: list[str]


def check(inventory: Inventory) -> Iterator[Result]:
    for deployment in inventory.deployments:
        for node in deployment.engines:
            if node.program:
                fronted = bool(deployment.gateways) and not (node.published or node.exposure)
                result = _dev_mode(node) or _judge(node, fronted)
                if isinstance(result, Pass):
                    result = unknown_network(deployment, node) or result
                yield result


def _dev_mode(node: Node) -> Result | None:
    on = switch(node, "VLLM_SERVER_DEV_MODE")
    if node.program is not Program.VLLM or on.at is None or on.value is False:
        return None
    if on.unknown:
        return on.inconclusive(node)
    summary = (
        "Development mode serves /collective_rpc, /reset_prefix_cache, /sleep and /server_info "
        "with no key."
    )
    return Fail(node, summary, "Unset VLLM_SERVER_DEV_MODE.", [on.at])


def _judge(node: Node, fronted: bool) -> Result:
    if fronted:
        return Pass(
            node,
            "A gateway is in front, and the engine is not published.",
            untested=("that nothing else on its network can reach the engine",),
        )
    key, host = _key(node), setting(node, "host")
    seen = [route for route in node.open_routes if not route.value.startswith(_HARMLESS)]
    local = not host.unknown and _is_loopback(str(host.value))
    if key.value:
        routes = sorted(
            {
                *(route.value for route in seen),
                *(() if local or host.unknown else _unkeyed_routes(node)),
            }
        )
        if routes:
            summary = f"The engine has a key, but serves {', '.join(routes)} without it."
            places = [*(route.at for route in seen), None if seen else host.at or key.at]
            severity = Severity.LOW if routes == [_METRICS] else None
            evidence = OpenRoutesEvidence(routes=routes)
            return Fail(node, summary, f"Let {_FENCE}", places, severity, evidence=evidence)
    path = node.exposure
    if path and not node.published and (not key.value or path.doubt is Doubt.WORKER_KEY):
        return key.inconclusive(node) if key.unknown and not path.keyed else _behind(node, path)
    if local and not (node.published or node.exposure):
        return Pass(node, "The engine listens only on loopback.")
    if key.value:
        needed = (
            [host]
            if node.program is Program.VLLM
            else [host, known_version(node), switch(node, "enable_metrics")]
        )
        if missing := next((found for found in needed if found.unknown), None):
            return missing.inconclusive(node)
        return Pass(node, "The engine's key covers its routes, or it is on loopback.")
    if key.unknown and (node.published or not (node.all_flags or node.open_routes)):
        return key.inconclusive(node)
    if node.published:
        summary = (
            "The engine is published with no key. Anyone who reaches it can use it, and choose "
            "any tenant's salt."
        )
        remedy = f"Stop publishing it. Bind it to 127.0.0.1, or let {_FENCE}"
        return Fail(node, summary, remedy, [node.published.at])
    summary = (
        "The engine is not seen to have a key or to be published. It is assumed that only your "
        "own proxy can reach it."
    )
    return Pass(node, summary, untested=("the network around the engine",))


def _behind(node: Node, path: Exposure) -> Result:
    """The verdict on an engine to which a published router or proxy leads."""
    at, detail = [path.entry.at], PathDetail(path=[path.entry.value, *path.hops])
    if path.keyed:
        untested = ("which of the router's routes its key covers",)
        summary = "The published router in front of the engine has a key."
        return Pass(node, summary, untested=untested, detail=detail)
    if path.doubt:
        return Inconclusive(node, *_DOUBTS[path.doubt], at, detail=detail)
    summary = (
        "The engine has no key, and is behind a published router that has none. Anyone who "
        "reaches the router can use it, and choose any tenant's salt."
    )
    return Fail(node, summary, f"Stop publishing the router, and let {_FENCE}", at, detail=detail)


def _key(node: Node) -> Setting:
    """Whether it has one. A reference counts, and so does a live node that guards /v1/models."""
    names = ("api_key", "VLLM_API_KEY") if node.program is Program.VLLM else ("api_key",)
    found = [setting(node, name) for name in names]
    for each in found:
        if each.value or (each.unknown and each.at):
            return Setting(True, each.at)
    if node.open_routes and Origin.MODELS in node.origins:
        return Setting(all(route.value != "/v1/models" for route in node.open_routes))
    return next((each for each in found if each.unknown), Setting(False))


def _unkeyed_routes(node: Node) -> list[str]:
    if node.program is Program.VLLM:
        return ["/invocations", "/generative_scoring", "/tokenize", _METRICS]
    realtime = has(node, "realtime-route") and not has(node, "keyed-realtime")
    metrics = switch(node, "enable_metrics").value
    return [route for route, served in (("/v1/realtime", realtime), (_METRICS, metrics)) if served]


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


RULE = Rule(
    "exposed-route",
    Severity.HIGH,
    check,
    Explanation(
        title="A route that bypasses keys is in the open",
        text="""
        vLLM's key covers only paths under `/v1`, `/v2`, `/inference` and `/cohere`, so
        `/invocations` runs the model for anyone. SGLang's misses the `/v1/realtime` WebSocket
        before 1.0.1. `/metrics`, which shows cache hits, needs no key on either. The rule fails
        when:

        - an engine has a key and such routes, listens beyond loopback, and has no gateway;
        - a live node with a key answered a route without it;
        - an engine is published with no key, or is behind a published router with none;
        - vLLM is in development mode.

        Services, Ingresses, routes, published ports and routers are followed to the engine. A
        public path through an unknown proxy, or one that the inputs do not resolve, is
        inconclusive. So is an engine or router that a script starts outside a container, and that
        may take callers with no key beyond loopback: a script does not show what the network lets
        in. Any other engine to which no public path leads is taken to be private.
        """,
        remedy="Let only a gateway or proxy with an allow-list of routes reach the engine.",
        controls=("I&S-06",),
        threats=("key-bypass",),
        order=180,
    ),
    skipped=NO_ENGINE,
)
