"""Services and routes: the names that lead to a pod, and the ways in from outside the cluster."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvfence.check.facts import Fact, Node, Placement
from kvfence.check.sources.proxies import is_monitoring, unknown_proxy
from kvfence.check.sources.yaml_tree import Tree

MAX_SERVICES = 64  # for one selector, from each of a pod's file, its folder and elsewhere

ROUTES = {
    "Ingress": "an Ingress",
    "HTTPRoute": "an HTTPRoute",
    "GRPCRoute": "a GRPCRoute",
    "TCPRoute": "a TCPRoute",
    "TLSRoute": "a TLSRoute",
    "Route": "a Route",
    "VirtualService": "a VirtualService",
    "IngressRoute": "an IngressRoute",
    "IngressRouteTCP": "an IngressRouteTCP",
    "HTTPProxy": "an HTTPProxy",
    "Mapping": "a Mapping",
    "ApisixRoute": "an ApisixRoute",
    "VirtualServer": "a VirtualServer",
    "VirtualServerRoute": "a VirtualServerRoute",
    "TransportServer": "a TransportServer",
    "TargetGroupBinding": "a TargetGroupBinding",
}
_BACKENDS = ("Service", "InferencePool")
_ANYWHERE = "*"
_PRIVATE_TYPES = ("", "ClusterIP", "ExternalName")
_VISIBILITY = ("networking.knative.dev/visibility", "networking.kserve.io/visibility")


class Object(Protocol):
    """What is read here of a Kubernetes object."""

    tree: Tree
    file: str
    overlay: str

    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def namespace(self) -> str: ...


@dataclass(frozen=True)
class Port:
    """A port of a Service or an InferencePool."""

    owner: Object
    number: str
    target: Tree  # the pod's, by number or by name
    public: Fact[str] | None
    has_pods: bool  # whether a workload in its own folder answers it


def _scope(item: Object) -> tuple[str, str]:
    return item.namespace, "" if item.namespace else posixpath.dirname(item.file)


class Services:
    def __init__(self, by_kind: Mapping[str, Sequence[Object]]) -> None:
        self._routes: dict[tuple[str, str], list[tuple[str, Object, Fact[str]]]] = defaultdict(list)
        self._ports: dict[object, list[Port]] = defaultdict(list)
        self._selectors: dict[tuple[str, ...], None] = {}
        self._defined: set[tuple[str, str, str]] = set()
        self._names: set[tuple[str, str, str]] = set()
        self._public: dict[tuple[str, str, str], Fact[str]] = {}
        self._loose_ends: list[tuple[str, Node]] = []
        self._unanswered: dict[Object, Fact[str]] = {}  # public, and not yet seen to select a pod
        self._labelled = {
            (posixpath.dirname(item.file), key, value.text)
            for objects in by_kind.values()
            for item in objects
            for key, value in item.tree.get("spec", "template", "metadata", "labels").fields.items()
        }
        for kind in ROUTES:
            for route in by_kind.get(kind, ()):
                self._add_route(route)
        for kind in _BACKENDS:
            for backend in by_kind.get(kind, ()):
                self._add_backend(backend)
        for item in (*by_kind.get("Service", ()), *by_kind.get("InferenceService", ())):
            self._add_implied_route(item)
        for (kind, name), ways in self._routes.items():
            for namespace, route, how in ways:
                spaces = (namespace, "") if namespace else (_ANYWHERE,)
                if not any((kind, name, space) in self._defined for space in spaces):
                    self._add_loose_end(route, how, name, namespace)

    def loose_ends(self) -> list[tuple[str, Node]]:
        """Ways in that lead to none of the pods read so far, each with the file that holds it."""
        while self._unanswered:
            backend, how = self._unanswered.popitem()
            self._add_loose_end(backend, how, backend.name, backend.namespace)
        return self._loose_ends

    def takes_name(self, name: str, pod: Object) -> bool:
        """Whether a Service that is applied with the pod has this name."""
        return (name, *_scope(pod)) in self._names

    def selecting(self, labels: Mapping[str, str], pod: Object) -> Iterator[Port]:
        """The ports that lead to a pod with these labels. What names no namespace is in any."""
        for keys in self._selectors:
            selector = keys, tuple(map(labels.get, keys))
            for space in (pod.namespace, "") if pod.namespace else (_ANYWHERE,):
                places = (pod.file, posixpath.dirname(pod.file))
                near = [p for place in places for p in self._listed(selector, space, place)]
                far = self._listed(selector, space, None)
                # Examples reuse labels. Only a namespace or an overlay joins two that are complete.
                joined = pod.overlay or space == pod.namespace != "" or not near
                for port in near + [port for port in far if joined or not port.has_pods]:
                    self._unanswered.pop(port.owner, None)
                    yield port

    def _listed(self, selector: object, space: str, place: str | None) -> list[Port]:
        return self._ports.get((selector, space, place), [])[:MAX_SERVICES]

    def _add_route(self, route: Object) -> None:
        spec = route.tree.get("spec")
        gateways = {gateway.text for gateway in spec.get("gateways").items} - {"mesh"}
        if route.kind == "VirtualService" and not gateways:
            return
        for tree in spec.walk():
            backends = [tree.get(key) for key in ("service", "serviceRef", "to", "resource")]
            for key in ("backendRefs", "alternateBackends", "services"):
                backends += tree.get(key).items
            named = [(b.get("kind").text, b.get("name"), b.get("namespace").text) for b in backends]
            named.append(("", tree.get("serviceName"), ""))
            for kind, name, namespace in named:
                self._add_way(route, kind or "Service", name, name.text, namespace)
            host = tree.get("destination", "host") or tree.get("service")
            address = host.text.rpartition("://")[2].partition(":")[0]
            service, namespace, *_ = *address.split("."), ""
            self._add_way(route, "Service", host, service, namespace)

    def _add_implied_route(self, item: Object) -> None:
        """Knative and KServe make a route unless told not to. Who can reach it is unknown."""
        labels, spec = item.tree.get("metadata", "labels"), item.tree.get("spec")
        if any(labels.get(key).text == "cluster-local" for key in _VISIBILITY):
            return
        for key, suffix in (("template", ""), ("predictor", "-predictor")):
            if part := spec.get(key):
                how = Fact("the route that its controller makes", part.at)
                self._add_loose_end(item, how, item.name + suffix, item.namespace)

    def _add_way(self, route: Object, kind: str, at: Tree, name: str, namespace: str) -> None:
        if name:
            namespace, how = namespace or route.namespace, Fact(ROUTES[route.kind], at.at)
            self._routes[kind, name].append((namespace, route, how))
            for space in (namespace, _ANYWHERE):
                self._public.setdefault((kind, name, space), how)

    def _add_backend(self, backend: Object) -> None:
        spec, namespace = backend.tree.get("spec"), backend.namespace
        spaces = (namespace, "") if namespace else (_ANYWHERE,)
        ways = (self._public.get((backend.kind, n, s)) for n in backend.names for s in spaces)
        how = next(filter(None, ways), None)
        if spec.get("type").text in ("LoadBalancer", "NodePort"):
            how = Fact(f"a {spec.get('type').text} Service", spec.get("type").at)
        elif spec.get("externalIPs").items:
            how = Fact("a Service with external addresses", spec.get("externalIPs").at)
        elif not how and spec.get("type").text not in _PRIVATE_TYPES:
            unknown = Fact("a Service of unknown type", spec.get("type").at)
            self._add_loose_end(backend, unknown, backend.name, namespace)
        for name in backend.names:
            self._defined |= {(backend.kind, name, space) for space in (namespace, _ANYWHERE)}
        selector = spec.get("selector", "matchLabels") or spec.get("selector")
        if backend.kind == "Service" and (selector or spec.get("externalName")):
            self._names.add((backend.name, *_scope(backend)))
        if not (keys := tuple(sorted(selector.fields))):
            if how:  # an ExternalName, or endpoints that are listed by hand
                self._add_loose_end(backend, how, spec.get("externalName").text, namespace)
            return
        self._selectors[keys] = None
        if how:
            self._unanswered[backend] = how
        values = tuple(selector.get(key).text for key in keys)
        folder = posixpath.dirname(backend.file)
        has_pods = all((folder, *pair) in self._labelled for pair in zip(keys, values, strict=True))
        for port in spec.get("ports").items or spec.get("targetPorts").items or [spec]:
            names = ("targetPort", "port", "number", "targetPortNumber")
            target = next(filter(None, map(port.get, names)), port.get("port"))
            entry = Port(backend, port.get("port").text, target, how, has_pods)
            for space in (namespace, _ANYWHERE):
                for place in (backend.file, folder, None):
                    self._ports[(keys, values), space, place].append(entry)

    def _add_loose_end(self, item: Object, how: Fact[str], host: str, namespace: str) -> None:
        if not is_monitoring(host or item.name):
            node = unknown_proxy(f"{item.kind} {item.name}", how.at, [host] * bool(host))
            node.published, node.namespace = how, namespace or None
            node.placement = Placement(item.file, node.name, item.overlay, f"{item.kind}/")
            self._loose_ends.append((item.file, node))
