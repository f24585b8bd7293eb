"""What could not be read, which forbids a clean exit."""

from collections.abc import Iterator

from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.rules.rule import Result, Rule
from kvfence.check.rules.settings import GET_LOG
from kvfence.findings import Severity, Verdict


def check(inventory: Inventory) -> Iterator[Result]:
    for item in inventory.unread:
        place = Node(f"{item.at.file}:{item.at.line}", item.at, set())
        yield Result(place, Verdict.INCONCLUSIVE, item.problem, item.remedy)
    engines = [node for deployment in inventory.deployments for node in deployment.engines]
    for node in engines:
        if node.program is None:
            summary = "The input does not show whether this node runs SGLang or vLLM."
            yield Result(node, Verdict.INCONCLUSIVE, summary, GET_LOG)
    if not engines:
        summary = "The inputs show what stands in front of the engines, but no engine."
        remedy = "Add the engines' manifests, logs or URLs."
        for node in inventory.nodes:
            yield Result(node, Verdict.INCONCLUSIVE, summary, remedy)


RULE = Rule("unread-input", Severity.MEDIUM, check, "Nothing was left unread.")
