"""Questions about a node that several rules ask."""

from collections.abc import Iterator

from kvfence.check.facts import ROLES, Doubt, Event, EventKind, Fact, Node, Origin, Program, Role
from kvfence.check.inventory import Deployment, Inventory
from kvfence.check.rules.helpers.settings import Setting, setting
from kvfence.check.rules.rule import Inconclusive, Result

PAIR = (Role.PREFILL, Role.DECODE)
NO_DECODE = "There is no SGLang decode node among the inputs."
NO_ENGINE = "There is no engine among the inputs."
NOT_DISAGGREGATED = "There is no disaggregated SGLang node among the inputs."


def role(node: Node) -> Role | None:
    if node.role:
        return node.role.value
    return ROLES.get(str(setting(node, "disaggregation_mode").value))


def engines(inventory: Inventory, program: Program | None = None) -> Iterator[Node]:
    wanted = (program,) if program else (Program.SGLANG, Program.VLLM)
    return (n for d in inventory.deployments for n in d.engines if n.program in wanted)


def sglang_in(inventory: Inventory, *roles: Role) -> Iterator[Node]:
    """The SGLang nodes that have one of these roles, or may have."""
    return (n for n in engines(inventory, Program.SGLANG) if role(n) in (*roles, None))


def role_unknown(node: Node) -> Result:
    return Inconclusive(
        node,
        "The input does not show whether this is a prefill, decode or single node.",
        "Add its log from the start, or the reply to `curl http://NODE/server_info`.",
    )


def backend(node: Node) -> Setting:
    return setting(node, "disaggregation_transfer_backend")


def device(node: Node) -> Setting:
    found = Setting(node.device.value, node.device.at) if node.device else setting(node, "device")
    if found.unknown:
        return found
    name = str(found.value).lower().partition(":")[0]
    return Setting("cuda" if name in ("gpu", "rocm") else name, found.at)


def has_started(node: Node) -> bool:
    return bool(node.pool_tokens or node.max_input_tokens or Origin.SERVER_INFO in node.origins)


def events(node: Node, *kinds: EventKind) -> list[Event]:
    return [event for event in node.events if event.kind in kinds]


def behind_gateway(deployment: Deployment) -> bool:
    """A published engine, router or proxy is a way round the gateway."""
    behind = (*deployment.engines, *deployment.routers)
    paths = (node.exposure for node in deployment.engines if node.exposure)
    return (
        bool(deployment.gateways)
        and not any(node.published for node in behind)
        and all(path.doubt is Doubt.UNRESOLVED for path in paths)  # `exposed-route` reports these
    )


def unknown_network(deployment: Deployment, engine: Node) -> Result | None:
    """The verdict if a script opens the engine's port, or its router's, to an unseen network."""
    opened = [node for node in (*deployment.routers, engine) if node.open_port]
    if not opened:
        return None
    which = "The engine" if opened[0] is engine else "A router before the engine"
    harm = "go round the gateway" if deployment.gateways else "use the engine"
    summary = (
        f"{which} may listen beyond loopback, and the input does not show what the network lets "
        f"in. Whoever reaches it can {harm} with no key, and choose any tenant's salt."
    )
    remedy = (
        "Give it --host 127.0.0.1 (--http-host for Dynamo's front end). If a firewall keeps "
        "callers from its port, waive this."
    )
    return Inconclusive(engine, summary, remedy, [node.open_port for node in opened[:3]])


def gateway_limit(deployment: Deployment) -> Fact[int] | None:
    """The longest prompt that gets through, if every way in is a gateway with a limit."""
    limits = [gateway.max_input_tokens for gateway in deployment.gateways]
    if not (behind_gateway(deployment) and all(limits)):
        return None
    return max(filter(None, limits), key=lambda fact: fact.value)
