"""Programs that are neither an engine nor a known router, and may still pass requests to one."""

import re
from collections.abc import Iterable

from kvfence.check.facts import Fact, Node, Origin, Position

MAX_ADDRESSES = 256

_PROXY = re.compile(
    r"nginx|openresty|envoy|proxy|traefik|caddy|litellm|kong|apisix|httpd|gateway|router|ingress"
    r"|cloudflared|ngrok|tailscale|socat|one-api|new-api|balancer|\bfrp"
)
_MONITORING = re.compile(
    r"prometheus|grafana|exporter|jaeger|alertmanager|zipkin"
    r"|(?<![a-z])(?:otel(?:col)?|loki|tempo)(?![a-z])"
)
_ADDRESS = re.compile(
    r"(?<![\w.-])(?:https?://[\w.-]{1,253}(?::\d{1,5})?|[A-Za-z][\w.-]{0,252}:\d{2,5}\b"
    r"|[a-z][\w.-]{0,200}\.svc(?:\.cluster\.local)?(?![\w.-]))"
)


def is_monitoring(name: str) -> bool:
    return bool(_MONITORING.search(name.lower()))


def unknown_proxy(name: str, at: Position, addresses: list[str]) -> Node:
    node = Node.router(name, at, Origin.DECLARED)
    node.flags["upstreams"] = Fact(addresses, at)
    node.is_unknown = True
    return node


def possible_proxy(name: str, at: Position, image: str, texts: Iterable[str]) -> Node | None:
    """A container that looks like a proxy, or whose command or settings name an address."""
    image = image.lower().rpartition("/")[2].partition(":")[0]
    if is_monitoring(image):
        return None
    found = dict.fromkeys(address for text in texts for address in _ADDRESS.findall(text))
    node = unknown_proxy(name, at, list(found)[:MAX_ADDRESSES])
    node.forwards = bool(_PROXY.search(f"{image} {name.lower()}"))
    return node if found or node.forwards else None
