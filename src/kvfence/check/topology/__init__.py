"""Which node sends requests to which, and so which nodes make up one deployment."""

from collections import defaultdict
from collections.abc import Sequence

from kvfence.check.facts import LiteLLMConfig, Node, Program, Role, UnreadInput
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.topology.exposure import mark_exposed
from kvfence.check.topology.grouping import group, grouped, role_of
from kvfence.check.topology.links import Links
from kvfence.check.topology.places import folder, unit

MAX_GUESSES = 16  # deployments with which a router is judged, if its workers are unknown

_LEADS_NOWHERE = "This gateway is not seen to lead to an engine in the inputs, so it clears none."
_GIVE_UPSTREAMS = "Add its settings, and the Service, router or engine that each upstream names."


def arrange(
    engines: list[Node],
    proxies: list[Node],
    others: Sequence[Node],
    litellm: Sequence[LiteLLMConfig] = (),
) -> Inventory:
    """`others` are programs that kvfence does not know, which may pass requests on."""
    gateways = [node for node in proxies if node.program is Program.GATEWAY]
    routers = [node for node in proxies if node.program is not Program.GATEWAY]
    links = Links(engines, routers, gateways, others)
    mark_exposed(links, [*routers, *others])
    for config in litellm:
        config.reaches = {url.value: links.nodes_at(url.value, url.at) for url in config.addresses}
    groups = group(engines, routers, links)
    home = {id(node): number for number, nodes in enumerate(groups) for node in nodes}
    fronts: dict[int, list[Node]] = defaultdict(list)
    unread = []
    for gateway in gateways:
        protected = _protected(gateway, links, home)
        for node in protected:
            fronts[id(node)].append(gateway)
        if engines and not protected and not links.is_shared(gateway):
            unread.append(UnreadInput(gateway.at, _LEADS_NOWHERE, _GIVE_UPSTREAMS))
    deployments = [part for nodes in groups for part in _by_gateways(nodes, fronts)]
    _add_routers(deployments, routers, links)
    placed = {id(node) for d in deployments for node in (*d.routers, *d.gateways)}
    for nodes in grouped((n for n in proxies if id(n) not in placed), unit).values():
        own = grouped(nodes, lambda node: node.program is Program.GATEWAY)
        deployments.append(Deployment(None, [], own.get(False, []), own.get(True, [])))
    _name(deployments)
    return Inventory(deployments, unread)


def _protected(gateway: Node, links: Links, home: dict[int, int]) -> list[Node]:
    """The engines that a gateway leads to. A guess counts only if it names one deployment."""
    found: dict[int, Node] = {}
    seen, pending = {id(gateway)}, [gateway]
    while pending:
        for link in links.of(pending.pop()):
            engines = (home[id(node)] for node in link.targets if id(node) in home)
            if not link.sure and not (link.likely and len(set(engines)) == 1):
                continue
            for node in link.targets:
                if id(node) in home:
                    found[id(node)] = node
                elif id(node) not in seen:
                    seen.add(id(node))
                    pending.append(node)
    return list(found.values())


def _by_gateways(engines: list[Node], fronts: dict[int, list[Node]]) -> list[Deployment]:
    """Single nodes part by the gateways before them. A pair has a gateway only as a whole."""
    if any(role_of(node) in (Role.PREFILL, Role.DECODE) for node in engines):
        # A decode that is given requests directly calls prefill itself.
        entries = [node for node in engines if role_of(node) is not Role.PREFILL]
        if not entries or any(fronts[id(n)] for n in engines if role_of(n) is Role.PREFILL):
            entries = engines
        every = {id(gateway): gateway for node in entries for gateway in fronts[id(node)]}
        parts = [(engines, list(every.values()) if all(fronts[id(n)] for n in entries) else [])]
    else:
        alike = grouped(engines, lambda node: tuple(map(id, fronts[id(node)])))
        parts = [(nodes, fronts[id(nodes[0])]) for nodes in alike.values()]
    return [
        Deployment(next((n.model.value for n in nodes if n.model), None), nodes, [], gateways)
        for nodes, gateways in parts
    ]


def _add_routers(deployments: list[Deployment], routers: list[Node], links: Links) -> None:
    home = {id(node): d for d in deployments for node in d.engines}
    reached: dict[int, list[Deployment]] = {}  # many routers may share one list of targets
    for router in routers:
        seen, pending = {id(router)}, [router]
        while pending:
            for link in links.of(pending.pop()):
                if id(link.targets) not in reached:
                    own = (home[id(node)] for node in link.targets if id(node) in home)
                    reached[id(link.targets)] = list({id(d): d for d in own}.values())
                for deployment in reached[id(link.targets)][: None if link.sure else MAX_GUESSES]:
                    if id(deployment) not in seen:
                        seen.add(id(deployment))
                        deployment.routers.append(router)
                onward = [n for n in links.relays(link) if id(n) not in seen]
                seen.update(map(id, onward))
                pending += onward


def _name(deployments: list[Deployment]) -> None:
    """By namespace and first node, with its place where that does not tell it from another."""

    def first(deployment: Deployment) -> Node:
        return (deployment.engines or deployment.routers or deployment.gateways)[0]

    for deployment in deployments:
        node = first(deployment)
        deployment.namespace = next((n.namespace for n in deployment.engines if n.namespace), None)
        own = node.placement.owner.partition("/")[2] if node.placement else ""
        deployment.name = "/".join(filter(None, (deployment.namespace, own or node.name)))
    for exact in (False, True):
        for alike in grouped(deployments, lambda d: d.name).values():
            for deployment in alike if len(alike) > 1 else ():
                node = first(deployment)
                place = f"{unit(node)}:{node.at.line}" if exact else "/".join(folder(node)[-2:])
                deployment.name = f"{deployment.name.partition(' (')[0]} ({place or unit(node)})"
