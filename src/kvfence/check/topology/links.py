"""Where each router, gateway and unknown proxy sends its requests."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvfence.check.facts import Node, Position, Program, Role
from kvfence.check.topology.directory import (
    ANY,
    ENGINES,
    Directory,
    levels,
    owner_key,
    pod_key,
)
from kvfence.check.topology.places import (
    Address,
    folder,
    in_cluster,
    is_declared,
    listens_on,
    unit,
)

MAX_SHARERS = 8  # of the routers that use one name, those that are given its far bearers

_URL_FLAGS = ("upstreams", "worker_urls", "prefill", "decode", "static_backends")
_SELECTORS = ("selector", "prefill_selector", "decode_selector", "k8s_label_selector")
_DISCOVERS_IN = ("service_discovery_namespace", "k8s_namespace")
_ROUTES_TO = {Program.SGLANG_ROUTER: Program.SGLANG, Program.VLLM_ROUTER: Program.VLLM}


@dataclass(frozen=True)
class Link:
    targets: list[Node]  # many links may share one list
    sure: bool = True  # false for a guess from where the nodes lie
    likely: bool = False  # a guess that nothing in the inputs speaks against


@dataclass(frozen=True)
class _Query:
    """The nodes with this key, less those that serve another port or lack one of the labels."""

    key: Hashable
    port: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    strict: bool = False  # else all of them, if none serves the port

    def among(self, nodes: list[Node]) -> list[Node]:
        nodes = [
            node
            for node in nodes
            if all(node.placement and node.placement.labels.get(k) == v for k, v in self.labels)
        ]
        return [node for node in nodes if self._serves(node)] or ([] if self.strict else nodes)

    def _serves(self, node: Node) -> bool:
        services = node.placement.services if node.placement else ()
        ports = (self.port,) if self.port else ("80", "443")
        mapped = {s.target for s in services if ("service", s.name) == self.key and s.port in ports}
        targets = mapped or {self.port}
        return "" in targets or listens_on(node) in targets | {""}


class Links:
    def __init__(
        self, engines: list[Node], routers: list[Node], gateways: list[Node], others: Sequence[Node]
    ) -> None:
        self._directory = Directory([*engines, *routers, *gateways, *others])
        self._lists: dict[Hashable, list[Node]] = {}
        self._links: dict[int, list[Link]] = defaultdict(list)
        self._askers: dict[tuple[_Query, str, Hashable], list[Node]] = defaultdict(list)
        self._unambiguous: dict[tuple[int, bool], bool] = {}
        self._has_router = bool(routers)
        self._lent = _lend_settings(gateways)
        sources = [*routers, *gateways, *others]
        lost = [(source, self._follow(source)) for source in sources]
        self._add_far_bearers(sources)
        self._routed, self._fronted = self._claimed(routers), self._claimed(gateways)
        for source, addresses in lost:
            self._guess(source, addresses)

    def of(self, source: Node) -> list[Link]:
        return self._links.get(id(source), [])

    def relays(self, link: Link) -> list[Node]:
        """The targets that pass a request on as it came."""
        return self._once(
            ("relays", id(link.targets)),
            lambda: [n for n in link.targets if not n.is_engine and not _is_gateway(n)],
        )

    def nodes_at(self, url: str, at: Position) -> list[Node]:
        """The engines and routers at an address that a file of settings names."""
        asker = Node(at.file, at, set(), Program.GATEWAY)  # so that the port must match too
        if address := Address.parse(url):
            self._follow_address(asker, address)
        targets = (node for link in self._links.pop(id(asker), ()) for node in link.targets)
        return [node for node in targets if not (node.is_unknown or _is_gateway(node))]

    def is_shared(self, gateway: Node) -> bool:
        """Whether it is a file of settings that a gateway's container also stands for."""
        return id(gateway) in self._lent

    def _once(self, key: Hashable, make: Callable[[], list[Node]]) -> list[Node]:
        if key not in self._lists:
            self._lists[key] = make()
        return self._lists[key]

    def _follow(self, source: Node) -> list[Address | None]:
        """Link what it names. Return what it names in vain, with None for what is no address."""
        lost: list[Address | None] = []
        for word in _words(source, _URL_FLAGS):
            if word is not None and (word.isdecimal() or word.lower() == "none"):
                continue  # a prefill's bootstrap port
            address = Address.parse(word) if word else None
            if not (address and self._follow_address(source, address)):
                lost.append(address)
        namespace = next(_words(source, _DISCOVERS_IN), None)
        for flag in (flag for flag in _SELECTORS if flag in source.flags):
            terms = [(word or "").partition("=") for word in _words(source, [flag])]
            labels = tuple((key, value.lstrip("=")) for key, _, value in terms)
            queries = [_Query(("label", *pair), labels=labels) for pair in labels[:1]]
            if not any(self._find(source, query, namespace) for query in queries):
                lost.append(None)
                if queries and not namespace:
                    self._discover_anywhere(source, queries[0])
        return lost

    def _discover_anywhere(self, source: Node, query: _Query) -> None:
        """A router that is given no namespace watches them all, if its account may."""
        matches = (self._matches(query, ANY, level) for level in self._directory.horizon(source))
        if found := next(filter(None, matches), None):
            self._links[id(source)].append(Link(found, sure=False))

    def _follow_address(self, source: Node, address: Address) -> bool:
        # A gateway is credited only with what listens on its upstream's port.
        on_port = partial(_Query, port=address.port, strict=_is_gateway(source))
        if address.is_local and source.placement:
            beside = self._directory.at(pod_key(source), ANY, unit(source))
            if found := on_port("").among([n for n in beside if n is not source]):
                self._links[id(source)].append(Link(found))
            if found or (in_cluster(source) and not source.published):
                return bool(found)
        if self._find(source, _Query(("url", address))):
            return True
        if address.is_local:
            return self._find(source, _Query(("port", address.port)))
        return any(
            self._find(source, on_port((kind, name)), namespace)
            for name, namespace in address.names()
            for kind in ("service", "name")
        )

    def _find(self, source: Node, query: _Query, namespace: str | None = None) -> bool:
        """Link the nearest match. Only a namespace makes a name hold beyond the nearest engines."""
        near = self._directory.horizon(source)
        if namespace := namespace or source.namespace:
            searched = [(namespace, level) for level in levels(source)]
            searched += [("", level) for level in near]
        else:
            searched = [(space, level) for level in near for space in ("", ANY)]
        for space, level in searched:
            if found := self._matches(query, space, level):
                exact = space == namespace
                sure = not _is_gateway(source) or self._is_one_service(found, exact)
                self._links[id(source)].append(Link(found, sure))
                if exact and not (source.placement and source.placement.project):
                    self._askers[query, space, ()].append(source)
                elif not _is_gateway(source) and (query.labels or in_cluster(source)):
                    self._askers[query, space, folder(source)].append(source)
                return True
        return False

    def _matches(self, query: _Query, space: str, level: Hashable) -> list[Node]:
        listed = self._directory.at(query.key, space, level)  # type: ignore[arg-type]
        return listed and self._once((query, space, level), lambda: query.among(listed))

    def _is_one_service(self, nodes: list[Node], exact: bool) -> bool:
        """Whether these can all be behind one address, rather than copies of one example."""
        if (id(nodes), exact) not in self._unambiguous:
            homes = {
                (n.namespace, n.placement.project if n.placement else "", exact or folder(n))
                for n in nodes
            }
            workloads = {(unit(n), n.placement.workload) for n in nodes if n.placement}
            loose = {(unit(n), n.role and n.role.value) for n in nodes if not n.placement}
            copied = any(len({name for _, name in s}) < len(s) for s in (workloads, loose))
            self._unambiguous[id(nodes), exact] = len(homes) == 1 and not copied
        return self._unambiguous[id(nodes), exact]

    def _add_far_bearers(self, sources: list[Node]) -> None:
        """A Service also selects pods in other files, unless those have a router of their own."""
        claimed = self._claimed(sources)
        for (query, space, level), askers in self._askers.items():
            rest = [n for n in self._matches(query, space, level) if id(n) not in claimed]
            for source in askers[:MAX_SHARERS] if rest else ():
                every = self._matches(query, space, level)
                sure = not _is_gateway(source) or self._is_one_service(every, exact=True)
                self._links[id(source)].append(Link(rest, sure))

    def _claimed(self, sources: list[Node]) -> set[int]:
        lists = {id(k.targets): k.targets for source in sources for k in self.of(source) if k.sure}
        return {id(node) for targets in lists.values() for node in targets}

    def _guess(self, source: Node, lost: list[Address | None]) -> None:
        if (self.of(source) and not lost) or not source.forwards:
            return
        links = self._links[id(source)]
        if _is_gateway(source):
            for address in dict.fromkeys(filter(None, lost)):
                found = self._nearest_engines(source, address.namespace, self._fronted)
                # With no router between, an upstream is one single node.
                singles = sum(bool(n.role and n.role.value is Role.SINGLE) for n in found)
                few = self._has_router or singles <= len(lost)
                if found and few and all(_may_answer(node, address, source) for node in found):
                    links.append(Link(found, sure=False, likely=True))
        elif own := self._beside(source, lost):
            links.append(Link(own))
        elif not (source.is_unknown and links):
            for namespace in dict.fromkeys(a.namespace if a else None for a in lost or [None]):
                # An address that names nothing here may still be a Service that was left out.
                claimed = self._routed if lost and not source.is_unknown else None
                if found := self._nearest_engines(source, namespace, claimed):
                    named = any(a and not (a.is_numeric or a.is_local) for a in lost)
                    likely = not source.is_unknown and not (named and in_cluster(found[0]))
                    links.append(Link(found, sure=False, likely=likely))

    def _beside(self, source: Node, lost: list[Address | None]) -> list[Node]:
        """The engines of its own object, whose operator makes the Services that lead to them."""
        elsewhere = any(a and a.namespace not in (None, source.namespace) for a in lost)
        if not source.placement or (source.namespace and elsewhere):
            return []
        return self._directory.at(owner_key(source), ANY, unit(source))

    def _nearest_engines(
        self, source: Node, namespace: str | None, claimed: set[int] | None
    ) -> list[Node]:
        key = ENGINES, _ROUTES_TO.get(source.program, ANY) if source.program else ANY
        namespace = namespace or source.namespace
        near = self._directory.horizon(source)
        searched = [(space, level) for level in near for space in (namespace or ANY, "")]
        searched += [(namespace, level) for level in levels(source) if namespace]
        for space, level in searched:
            if listed := self._directory.at(key, space, level):
                if claimed is None:
                    return listed
                if free := self._unclaimed(listed, claimed):
                    return free
        return []

    def _unclaimed(self, nodes: list[Node], claimed: set[int]) -> list[Node]:
        key = id(nodes), id(claimed)
        return self._once(key, lambda: [node for node in nodes if id(node) not in claimed])


def _is_gateway(node: Node) -> bool:
    return node.program is Program.GATEWAY


def _words(node: Node, flags: Sequence[str]) -> Iterator[str | None]:
    """The items of these flags' values, with None for one that is not spelt out."""
    for value in (node.flags[flag].value for flag in flags if flag in node.flags):
        for item in value if isinstance(value, list) else [value]:
            yield from item.replace(",", " ").split() if isinstance(item, str) else [None]


def _may_answer(engine: Node, address: Address, gateway: Node) -> bool:
    """Whether an engine, whose own address the inputs do not give, may be at this one."""
    if in_cluster(engine):
        return False
    if address.is_local:
        return not (is_declared(engine) and not engine.image and listens_on(engine))
    if address.is_numeric:
        return True
    unnamed = not engine.placement and not (address.namespace and is_declared(engine))
    return unnamed and folder(engine) in (folder(gateway), ())


def _lend_settings(gateways: list[Node]) -> set[int]:
    """Give a gateway's command the only settings that lie by it. Return the files so used."""
    files: dict[Hashable, list[Node]] = defaultdict(list)
    for node in gateways:
        if "upstreams" in node.flags and not node.placement:
            for key in (*levels(node)[1:], repr(node.flags["upstreams"].value)):
                files[key].append(node)
    lent: set[int] = set()
    for node in gateways:
        if "upstreams" not in node.flags:
            # Not from a sibling folder, which may be another environment's.
            found = files.get(folder(node), [])
            if len(found) == 1:
                node.flags |= found[0].flags
                node.max_input_tokens = found[0].max_input_tokens
                lent.add(id(found[0]))
        elif node.placement:
            lent.update(map(id, files.pop(repr(node.flags["upstreams"].value), ())))
    return lent
