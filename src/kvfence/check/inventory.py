"""The merged view of a deployment, which is all that a rule sees."""

from dataclasses import dataclass, field

from kvfence.catalog.advisories import Catalogue, built_in
from kvfence.check.facts import Fact, LiteLLMConfig, Node, UnreadInput


@dataclass
class Deployment:
    """Engines that serve one model together, and what leads to them."""

    model: str | None
    engines: list[Node]
    routers: list[Node] = field(default_factory=list)
    gateways: list[Node] = field(default_factory=list)
    name: str = ""
    namespace: str | None = None


@dataclass
class Inventory:
    deployments: list[Deployment]
    unread: list[UnreadInput] = field(default_factory=list)
    # The operator's word that a proxy of theirs gives every request its tenant's cache_salt.
    salted: bool = False
    catalogue: Catalogue = field(default_factory=built_in)
    litellm: list[LiteLLMConfig] = field(default_factory=list)
    written_keys: list[Fact[str]] = field(default_factory=list)  # LiteLLM's variables, by name

    @property
    def nodes(self) -> list[Node]:
        """Each once, though a router may stand in front of several deployments."""
        every = (n for d in self.deployments for n in (*d.engines, *d.routers, *d.gateways))
        return list({id(node): node for node in every}.values())
