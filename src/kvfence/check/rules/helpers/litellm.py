"""What the rules on LiteLLM's configuration share."""

from contextlib import suppress

from kvfence.check.facts import LiteLLMConfig, Node, Position
from kvfence.check.rules.rule import Inconclusive, Result
from kvfence.errors import InputError
from kvfence.wire.endpoint import Endpoint

ADD_CALLBACK = (
    "Under litellm_settings, set `callbacks: [kvfence.litellm.before_gateway]`, or "
    "kvfence.litellm.alone if there is no gateway."
)
RUNS_IT = "that LiteLLM runs with this configuration"


def subject(config: LiteLLMConfig) -> Node:
    return Node(f"{config.at.file}:{config.at.line}", config.at, set())


def listed(gateways: list[Node], flag: str) -> set[str]:
    return {item for node in gateways if flag in node.flags for item in node.flags[flag].value}


def direct_address(config: LiteLLMConfig, gateways: list[Node]) -> Position | None:
    """Where a model's address is one of the gateways' upstreams."""
    upstreams = listed(gateways, "upstreams")
    for address in config.addresses:
        with suppress(InputError):
            if str(Endpoint.parse(address.value)) in upstreams:
                return address.at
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
