"""Which engines serve requests together.

Halves are paired by the strongest sign that makes a whole pair: a router's list of workers, an
owner, a shared name, a project or file, and last a folder. Two namespaces are joined only by a
router.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import PurePath
from typing import TypeVar

from kvfence.check.facts import Node, Role
from kvfence.check.topology.directory import owner_key
from kvfence.check.topology.links import Links
from kvfence.check.topology.places import folder, in_cluster, is_declared, unit

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")
_Sign = Callable[[Node], Hashable]  # None where a node shows no such sign

_PAIR = {Role.PREFILL, Role.DECODE}
_ROLE_WORD = re.compile(r"prefill|decode")


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def role_of(node: Node) -> Role | None:
    return node.role.value if node.role else None


def model_of(node: Node) -> str | None:
    name = node.model.value if node.model else None
    return PurePath(name).name.lower() or name if isinstance(name, str) else None


def group(engines: list[Node], routers: list[Node], links: Links) -> list[list[Node]]:
    """The engines of each deployment, in the order of the inputs."""
    routed = _components(routers, links)
    pairs = _Pairs([node for node in engines if role_of(node) is not Role.SINGLE])
    pairs.match(lambda node: routed.get(id(node)), _together)
    signs: list[_Sign] = [
        lambda node: owner_key(node) if in_cluster(node) else None,
        lambda node: (prefix := _prefix(node)) and (unit(node), prefix),
        unit,
        lambda node: (prefix := _prefix(node)) and (folder(node), prefix),
    ]
    for sign in signs:
        pairs.match_by_namespace(sign, _together)
    for depth in range(max((len(folder(node)) for node in pairs.loose), default=0), -1, -1):
        pairs.match_by_namespace(_folder_at(depth), _nearby)

    def alone(node: Node) -> Hashable:
        single = role_of(node) is Role.SINGLE
        place = unit(node) if node.placement or is_declared(node) else folder(node)
        return node.program, node.namespace, model_of(node), single, routed.get(id(node), place)

    singles = [node for node in engines if role_of(node) is Role.SINGLE]
    groups = [*pairs.whole, *grouped([*singles, *pairs.loose], alone).values()]
    order = {id(node): number for number, node in enumerate(engines)}
    groups = [sorted(nodes, key=lambda node: order[id(node)]) for nodes in groups]
    return sorted(groups, key=lambda nodes: order[id(nodes[0])])


def by_model(engines: Iterable[Node]) -> list[list[Node]]:
    """Engines by program and model alone, wherever they run, as a baseline lists them."""
    groups = []
    for same_engine in grouped(engines, lambda node: node.program).values():
        models = grouped(same_engine, model_of)
        loose = [m for m, nodes in models.items() if m is None or len(_halves(nodes)) == 1]
        strays = [node for model in loose for node in models.pop(model)]
        whole = list(models.values())
        groups += [whole[0] + strays] if len(whole) == 1 else [*whole, *filter(None, [strays])]
    return groups


def _together(nodes: list[Node]) -> bool:
    return True


def _nearby(nodes: list[Node]) -> bool:
    """Whether these may be one pair's halves, rather than parts of many examples."""
    if not any(map(is_declared, nodes)):
        return True
    if len({folder(node) for node in nodes}) <= 2:
        return len(set(map(model_of, nodes)) - {None}) <= 2
    return all(node.namespace for node in nodes) and len(set(map(model_of, nodes)) - {None}) <= 1


class _Pairs:
    def __init__(self, nodes: list[Node]) -> None:
        self.loose = nodes
        self.whole: list[list[Node]] = []

    def match_by_namespace(self, sign: _Sign, related: Callable[[list[Node]], bool]) -> None:
        self.match(lambda n: None if (key := sign(n)) is None else (key, n.namespace), related)
        # What names no namespace may be in any one.
        self.match(sign, lambda ns: len({n.namespace for n in ns} - {None}) <= 1 and related(ns))

    def match(self, sign: _Sign, related: Callable[[list[Node]], bool]) -> None:
        def key(node: Node) -> Hashable:
            return None if (value := sign(node)) is None else (value, node.program)

        if not self.loose:
            return
        pairs: dict[Hashable, list[list[Node]]] = defaultdict(list)
        for nodes in self.whole:
            for value in set(map(key, nodes)):
                pairs[value].append(nodes)
        pools, self.loose = grouped(self.loose, key), []
        for value, nodes in pools.items():
            self.loose += nodes if value is None else self._pair(nodes, pairs[value], related)

    def _pair(
        self, nodes: list[Node], pairs: list[list[Node]], related: Callable[[list[Node]], bool]
    ) -> list[Node]:
        """Make what pairs these nodes allow, beside those found before. Return the rest."""
        rest = []
        earlier = grouped(pairs, lambda pair: model_of(pair[0]))
        for model, same in grouped(nodes, model_of).items():
            known = earlier.get(model, [])
            if model and _halves(same) == _PAIR and related(same):
                self.whole.append(same)
                pairs.append(same)
            elif model and len(known) == 1 and _extends(same, known[0], related):
                known[0].extend(same)
            else:
                rest += same
        # Halves can name one model by two paths, and must still be compared.
        if _halves(rest) == _PAIR and related(rest):
            self.whole.append(rest)
        elif rest and len(pairs) == 1 and _extends(rest, pairs[0], related):
            pairs[0].extend(rest)
        else:
            return rest
        return []


def _extends(nodes: list[Node], pair: list[Node], related: Callable[[list[Node]], bool]) -> bool:
    """Whether lone halves are more workers of a pair. Another example's folder is not its own."""
    places = {folder(node) for node in pair}
    return related([*nodes, *pair]) and all(
        folder(node) in places or node.namespace or not is_declared(node) for node in nodes
    )


def _halves(nodes: list[Node]) -> set[Role | None]:
    return set(map(role_of, nodes)) & _PAIR


def _folder_at(depth: int) -> _Sign:
    return lambda node: folder(node)[:depth] if len(folder(node)) >= depth else None


def _prefix(node: Node) -> str | None:
    """Its release, or what its name has before its role, as in `staging-prefill`."""
    if node.placement and (release := node.placement.labels.get("app.kubernetes.io/instance")):
        return release
    if not (node.placement or is_declared(node)):
        return None  # logs are named after hosts, and any prefill may serve any decode
    own = node.placement.workload if node.placement else node.name
    for name in (own.rpartition("/")[2], unit(node).rpartition("/")[2]):
        before, *after = _ROLE_WORD.split(name.lower(), maxsplit=1)
        # A bare number is a replica's.
        if after and (prefix := re.sub(r"\d+[\W_]*$", "", before).strip("-_.")):
            return prefix
    return None


def _components(routers: list[Node], links: Links) -> dict[int, int]:
    """For each engine that a router names, a number shared by all that routers join to it."""
    parent: dict[int, int] = {}

    def root(key: int) -> int:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    lists: set[int] = set()
    engines: list[int] = []
    for router in routers:
        for link in (link for link in links.of(router) if link.sure):
            parent[root(id(link.targets))] = root(id(router))
            if id(link.targets) not in lists:
                lists.add(id(link.targets))
                for node in (node for node in link.targets if node.is_engine):
                    parent[root(id(node))] = root(id(router))
                    engines.append(id(node))
    return {key: root(key) for key in engines}
