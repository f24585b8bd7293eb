"""Kubernetes objects, and the set of them in which references are looked up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvfence.check.sources.kubernetes.services import Services
from kvfence.check.sources.yaml_tree import Tree

T = TypeVar("T")

# In an OpenShift Template, and in many charts' values.
_HOLDS_OBJECTS = ("objects", "extraObjects", "extraManifests", "extraDeploy", "extraResources")


@dataclass(eq=False)
class Object:
    tree: Tree
    file: str  # the input that its nodes are credited to
    partial: bool = False  # a patch whose base is missing
    open_args: bool = False  # some of its arguments may be missing too
    doubtful: bool = False  # an overlay may change it in a way that is not modelled
    former_names: tuple[str, ...] = ()  # before Kustomize's prefixes and suffixes
    overlay: str = ""  # the kustomization that built it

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
        self.by_kind: dict[str, list[Object]] = defaultdict(list)
        for item in self.objects:
            self.by_kind[item.kind].append(item)
            for name in dict.fromkeys(item.names):
                self._named.add((item.kind, name), item.namespace, item)
                self._in_file.add((item.file, item.kind, name), item.namespace, item)
        ways_in = defaultdict(list, {kind: [*items] for kind, items in self.by_kind.items()})
        for item in self.objects:
            for tree in (tree for key in _HOLDS_OBJECTS for tree in item.tree.get(key).items):
                ways_in[tree.get("kind").text].append(Object(tree, item.file, overlay=item.overlay))
        self.services = Services(ways_in)

    def find(self, kind: str, name: str, near: Object) -> Object | None:
        """None too if several files define it, as nothing tells which of them applies."""
        if found := self._in_file.get((near.file, kind, name), near.namespace):
            return found[-1]
        found = self._named.get((kind, name), near.namespace)
        return found[0] if len(found) == 1 else None
