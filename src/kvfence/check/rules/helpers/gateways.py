"""When a rule may credit a gateway: only if callers cannot go round it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from kvfence.check.facts import Doubt, Fact, Node
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.litellm import direct_address
from kvfence.check.rules.helpers.nodes import PAIR, role
from kvfence.check.rules.rule import Inconclusive, Pass, Result

# A rule's results on a deployment, if every request does, or does not, come through its gateways.
Judge = Callable[[Deployment, bool], Iterable[Result]]


def crediting_gateways(inventory: Inventory, judge: Judge) -> Iterator[Result]:
    """Each deployment's results. A pass that needs a gateway is inconclusive beside a way round."""
    for deployment in inventory.deployments:
        fronted = _is_fronted(deployment)
        ways = _ways_round(inventory, deployment) if fronted else {}
        unaided = defaultdict(list)
        for result in judge(deployment, False) if ways else ():
            unaided[id(result.node)].append(result)
        for result in judge(deployment, fronted):
            way, alone = ways.get(id(result.node)), unaided[id(result.node)]
            if not way or not isinstance(result, Pass):
                yield result
            elif all(isinstance(other, Pass) for other in alone):
                yield from alone
            else:
                yield Inconclusive(
                    result.node, way.summary, way.remedy, way.at, detail=result.detail
                )


def gateway_limit(deployment: Deployment, fronted: bool) -> Fact[int] | None:
    """The longest prompt that gets through, if every way in is a gateway with a limit."""
    limits = [gateway.max_input_tokens for gateway in deployment.gateways]
    if not (fronted and all(limits)):
        return None
    return max(filter(None, limits), key=lambda fact: fact.value)


def unknown_network(deployment: Deployment, node: Node) -> Result | None:
    """The verdict if a script opens the node's port, or its router's, to an unseen network."""
    opened = [each for each in (*deployment.routers, node) if each.open_port]
    if not opened:
        return None
    which = "An engine" if opened[0].is_engine else "A router before the engine"
    harm = "go round the gateway" if deployment.gateways else "use the engine"
    summary = (
        f"{which} may listen beyond loopback, and the input does not show what the network lets "
        f"in. Whoever reaches it can {harm} with no key, and choose any tenant's salt."
    )
    remedy = (
        "Give it --host 127.0.0.1 (--http-host for Dynamo's front end). If a firewall keeps "
        "callers from its port, waive this."
    )
    return Inconclusive(node, summary, remedy, [each.open_port for each in opened[:3]])


def _is_fronted(deployment: Deployment) -> bool:
    """Whether it has a gateway, and no engine, router or proxy is seen to be published too."""
    paths = (node.exposure for node in deployment.engines if node.exposure)
    return (
        bool(deployment.gateways)
        and not any(node.published for node in (*deployment.engines, *deployment.routers))
        and all(path.doubt is Doubt.UNRESOLVED for path in paths)
    )


def _ways_round(inventory: Inventory, deployment: Deployment) -> dict[int, Result]:
    """By each node's id. What reaches one engine bears on its routers, and on its whole pair."""
    engines = deployment.engines
    ways = {id(n): way for n in engines if (way := _way_round(inventory, deployment, n))}
    if first := next(iter(ways.values()), None):
        paired = any(role(node) in PAIR for node in engines)
        for node in (*deployment.routers, *(engines if paired else ())):
            ways.setdefault(id(node), first)
    return ways


def _way_round(inventory: Inventory, deployment: Deployment, engine: Node) -> Result | None:
    if engine.exposure:
        summary = "A public path that the inputs do not follow to its end may go round the gateway."
        remedy = "Add the Services, workloads and settings that the path names."
        return Inconclusive(engine, summary, remedy, [engine.exposure.entry.at])
    for config in inventory.litellm:
        if at := direct_address(config, deployment):
            summary = "LiteLLM sends requests to the gateway's upstream, and so round the gateway."
            return Inconclusive(engine, summary, "Point api_base at the gateway.", [at])
    return unknown_network(deployment, engine)
