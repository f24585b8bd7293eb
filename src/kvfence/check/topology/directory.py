"""An index of nodes by name, label, port and owner, which finds the nearest that match."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from kvfence.check.facts import Node, Program
from kvfence.check.topology.places import Address, folder, in_cluster, listens_on, unit

ANY = "*"  # in place of a namespace or a program
ENGINES = "engines"

Level = str | tuple[str, ...]  # a unit, or a folder with all that is below it


class Directory:
    """A repository uses one name in many examples, so a name means its nearest bearer."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._index: dict[tuple[Hashable, str, Level], list[Node]] = defaultdict(list)
        for node in nodes:
            around = levels(node)
            for key in dict.fromkeys(_keys(node)):
                for namespace in (node.namespace or "", ANY):
                    for level in around:
                        self._index[key, namespace, level].append(node)

    def at(self, key: Hashable, namespace: str, level: Level) -> list[Node]:
        return self._index.get((key, namespace, level), [])

    def horizon(self, source: Node) -> list[Level]:
        """From a node's unit out to the first folder that holds an engine."""
        around = levels(source)
        holding = (n for n in range(1, len(around)) if self.at((ENGINES, ANY), ANY, around[n]))
        return around[: next(holding, len(around)) + 1]


def levels(node: Node) -> list[Level]:
    path = folder(node)
    return [unit(node), *(path[:depth] for depth in range(len(path), -1, -1))]


def owner_key(node: Node) -> Hashable:
    return "owner", unit(node), node.namespace, node.placement and node.placement.owner


def pod_key(node: Node) -> Hashable:
    return owner_key(node), node.placement and node.placement.workload


def _keys(node: Node) -> Iterator[Hashable]:
    if node.is_engine:
        programs = [node.program] if node.program else [Program.SGLANG, Program.VLLM]
        yield from ((ENGINES, program) for program in (*programs, ANY))
    if place := node.placement:
        yield pod_key(node)
        yield from (("service", service.name) for service in place.services)
        if not place.name_taken:
            yield "name", place.workload.lower()
        if node.is_engine:
            yield from (("label", *pair) for pair in place.labels.items())
        if node.is_engine and place.owner:
            yield owner_key(node)
    else:
        yield "name", node.name.lower()
    if address := Address.parse(node.url or ""):
        yield "url", address
        yield "name", address.host
    if (host := node.flags.get("host")) and (bound := Address.parse(str(host.value))):
        yield from [("url", Address(bound.host, listens_on(node)))] * (not bound.is_local)
    if not in_cluster(node) and (port := listens_on(node)):
        yield "port", port
