"""What the rules on LiteLLM's configuration share."""

from contextlib import suppress
from urllib.parse import urlsplit

from kvfence.check.facts import LiteLLMConfig, Node, Position
from kvfence.check.inventory import Deployment
from kvfence.check.rules.rule import Inconclusive, Result
from kvfence.check.topology.places import Address
from kvfence.errors import InputError
from kvfence.wire.endpoint import Endpoint

ADD_CALLBACK = (
    "Under litellm_settings, set `callbacks: [kvfence.litellm.before_gateway]`, or "
    "kvfence.litellm.alone if there is no gateway."
)
RUNS_IT = "that LiteLLM runs with this configuration"


def subject(config: LiteLLMConfig) -> Node:
    return Node(f"{config.at.file}:{config.at.line}", config.at, set())


def keys_subject(at: Position) -> Node:
    """What stands for the variables that a file gives LiteLLM. No edit to the file renames it."""
    return Node(f"{at.file} (LiteLLM)", at, set())


def listed(gateways: list[Node], flag: str) -> set[str]:
    return {item for node in gateways if flag in node.flags for item in node.flags[flag].value}


def direct_address(config: LiteLLMConfig, deployment: Deployment) -> Position | None:
    """Where a model's address is behind the deployment's gateways.

    An address at which the inputs show no node is compared with the gateways' upstreams.
    """
    upstreams = set(map(_socket, listed(deployment.gateways, "upstreams"))) - {None}
    behind = set(map(id, (*deployment.engines, *deployment.routers)))
    for url in config.addresses if deployment.gateways else ():
        found = config.reaches.get(url.value)
        if behind.intersection(map(id, found)) if found else _socket(url.value) in upstreams:
            return url.at
    return None


def _socket(url: str) -> tuple[str, str, str] | None:
    """An address and its path, with one spelling for this host."""
    with suppress(InputError):
        spelt = str(Endpoint.parse(url))
        if address := Address.parse(spelt):
            return "" if address.is_local else address.host, address.port, urlsplit(spelt).path
    return None


def doubted(config: LiteLLMConfig) -> Result | None:
    """The verdict on a configuration of which it is not known what LiteLLM will load."""
    if config.doubt is None:
        return None
    why, at = config.doubt
    summary = f"It is not known whether LiteLLM runs a kvfence callback. {why}"
    remedy = (
        "Give the configuration that LiteLLM loads, as plain YAML with its callbacks spelt out, "
        "and the files that it includes beside it."
    )
    return Inconclusive(subject(config), summary, remedy, [at])
