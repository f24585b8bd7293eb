"""Questions about a node that several rules ask."""

from collections.abc import Iterator

from kvfence.check.facts import ROLES, Event, EventKind, Node, Origin, Program, Role
from kvfence.check.inventory import Inventory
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
