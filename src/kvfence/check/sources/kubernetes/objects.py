"""Kubernetes objects, and the set of them in which references are looked up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvfence.check.facts import Fact
from kvfence.check.sources.yaml_tree import Tree

T = TypeVar("T")


@dataclass(eq=False)
class Object:
    tree: Tree
    file: str  # the input that its nodes are credited to
    partial: bool = False  # a patch whose base is missing
    open_args: bool = False  # some of its arguments may be missing too
    former_names: tuple[str, ...] = ()  # before Kustomize's prefixes and suffixes

    @property
    def kind(self) -> str:
        return self.tree.get("kind").text

    @property
    def name(self) -> str:
        metadata = self.tree.get("metadata")
        return metadata.get("name").text or metadata.get("generateName").text.rstrip("-")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.former_names)

    @property
    def namespace(self) -> str:
        return self.tree.get("metadata", "namespace").text


def unlisted(document: Tree) -> Iterator[Tree]:
    """The objects in a document, which may be `kubectl get`'s list of them."""
    kind = document.get("kind")
    if document.items or (document.get("items").items and (not kind or kind.text.endswith("List"))):
        for item in document.items or document.get("items").items:
            if item.fields and "kind" not in item and kind:  # as the API itself lists them
                item = item.holding(item.fields | {"kind": kind.holding(kind.text[:-4])})
            yield from unlisted(item)
    elif document.fields:
        yield document


class _Namespaced(Generic[T]):
    """An index by key and namespace. An object that names no namespace could be in any."""

    def __init__(self) -> None:
        self._entries: dict[object, dict[str, list[T]]] = {}

    def add(self, key: object, namespace: str, value: T) -> None:
        self._entries.setdefault(key, {}).setdefault(namespace, []).append(value)

    def get(self, key: object, namespace: str) -> list[T]:
        spaces = self._entries.get(key, {})
        anywhere = [] if namespace else next(iter(spaces.values()), [])
        return spaces.get(namespace) or spaces.get("") or anywhere


class Cluster:
    """Objects that are applied together, indexed so that a look-up takes constant time."""

    def __init__(self, objects: Iterable[Object]) -> None:
        self.objects = list(objects)
        self.used: set[Tree] = set()  # Secrets and ConfigMaps' entries that a pod has read
        self._named = _Namespaced[Object]()
        self._in_file = _Namespaced[Object]()
        self._routes = _Namespaced[Fact[str]]()
        self._exposed = _Namespaced[tuple[Tree, Fact[str]]]()
        self._selectors: dict[tuple[str, ...], None] = {}
        self.by_kind: dict[str, list[Object]] = defaultdict(list)
        for item in self.objects:
            self.by_kind[item.kind].append(item)
            for name in dict.fromkeys(item.names):
                self._named.add((item.kind, name), item.namespace, item)
                self._in_file.add((item.file, item.kind, name), item.namespace, item)
        for kind in ("Ingress", "HTTPRoute", "GRPCRoute", "Route"):
            for route in self.by_kind[kind]:
                self._add_route(route)
        for service in self.by_kind["Service"]:
            self._add_service(service)

    def find(self, kind: str, name: str, near: Object) -> Object | None:
        """None too if several files define it, as nothing tells which of them applies."""
        if found := self._in_file.get((near.file, kind, name), near.namespace):
            return found[-1]
        found = self._named.get((kind, name), near.namespace)
        return found[0] if len(found) == 1 else None

    def exposures(self, labels: dict[str, str], namespace: str) -> Iterator[tuple[Tree, Fact[str]]]:
        """The target port of each Service that lets outsiders reach pods with these labels."""
        for keys in self._selectors:
            yield from self._exposed.get((keys, tuple(map(labels.get, keys))), namespace)[:64]

    def _add_route(self, route: Object) -> None:
        for tree in route.tree.get("spec").walk():
            backends = [tree.get("service"), tree.get("to"), *tree.get("backendRefs").items]
            names = [b.get("name") for b in backends if b.get("kind").text in ("", "Service")]
            for name in filter(None, [*names, tree.get("serviceName")]):
                self._routes.add(name.text, route.namespace, Fact(route.kind, name.at))

    def _add_service(self, service: Object) -> None:
        spec = service.tree.get("spec")
        ways = [way for name in service.names for way in self._routes.get(name, service.namespace)]
        if spec.get("type").text in ("LoadBalancer", "NodePort"):
            how = Fact(f"a {spec.get('type').text} Service", spec.get("type").at)
        elif spec.get("externalIPs"):
            how = Fact("a Service with external addresses", spec.get("externalIPs").at)
        elif ways:
            article = "an" if ways[0].value in ("Ingress", "HTTPRoute") else "a"
            how = Fact(f"{article} {ways[0].value}", ways[0].at)
        else:
            return
        if keys := tuple(sorted(spec.get("selector").fields)):
            self._selectors[keys] = None
            values = tuple(spec.get("selector", key).text for key in keys)
            for port in spec.get("ports").items or [spec.get("ports")]:
                target = port.get("targetPort") or port.get("port")
                self._exposed.add((keys, values), service.namespace, (target, how))
