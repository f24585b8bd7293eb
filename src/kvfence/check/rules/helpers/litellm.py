"""What the rules on LiteLLM's configuration share."""

from kvfence.check.facts import LiteLLMConfig, Node
from kvfence.check.rules.rule import Inconclusive, Result

ADD_CALLBACK = (
    "Under litellm_settings, set `callbacks: [kvfence.litellm.before_gateway]`, or "
    "kvfence.litellm.alone if there is no gateway."
)
RUNS_IT = "that LiteLLM runs with this configuration"


def subject(config: LiteLLMConfig) -> Node:
    return Node(f"{config.at.file}:{config.at.line}", config.at, set())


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
