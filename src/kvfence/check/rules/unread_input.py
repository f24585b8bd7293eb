"""What could not be read, which forbids a clean exit."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.litellm import keys_subject, subject
from kvfence.check.rules.helpers.settings import GET_LOG
from kvfence.check.rules.rule import Inconclusive, Result, Rule
from kvfence.findings import Severity


def check(inventory: Inventory) -> Iterator[Result]:
    for item in inventory.unread:
        place = Node(f"{item.at.file}:{item.at.line}", item.at, set())
        yield Inconclusive(place, item.problem, item.remedy)
    engines = [node for deployment in inventory.deployments for node in deployment.engines]
    for node in engines:
        if node.program is None:
            summary = "The input does not show whether this node runs SGLang or vLLM."
            yield Inconclusive(node, summary, GET_LOG)
    if not engines:
        summary = "The inputs show what stands in front of the engines, but no engine."
        remedy = "Add the engines' manifests, logs or URLs."
        fronts = [*inventory.nodes, *map(subject, inventory.litellm)]
        for node in fronts or [keys_subject(key.at) for key in inventory.written_keys[:1]]:
            yield Inconclusive(node, summary, remedy)


RULE = Rule(
    "unread-input",
    Severity.MEDIUM,
    check,
    Explanation(
        title="Part of the input may describe a node, and could not be read",
        text="""
        The rules cannot judge a node that kvfence could not read: an unrendered template, a node
        whose engine is not named, or the engine behind a router. The finding is inconclusive, so
        the check does not exit 0.
        """,
        remedy="Give what the finding asks for, such as the rendered manifest or the engine's log.",
        order=210,
    ),
    skipped="",
)
