"""Prefill cuts a prompt, and decode reads the slots that it never wrote."""

from collections.abc import Iterator

from kvfence.check.facts import Node, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.guard_credit import with_credit
from kvfence.check.rules.nodes import role, role_unknown
from kvfence.check.rules.rule import Result, Rule
from kvfence.check.rules.settings import switch
from kvfence.findings import Severity, Verdict

_GUARDED = "The guard enforces on both roles, so decode refuses a truncated transfer."


def check(inventory: Inventory) -> Iterator[Result]:
    for node, credit in with_credit(inventory, Role.PREFILL):
        result = _judge(node)
        yield result if result.verdict is Verdict.PASS else credit.apply(result, _GUARDED)


def _judge(node: Node) -> Result:
    truncates = switch(node, "allow_auto_truncate")
    if truncates.unknown:
        return truncates.inconclusive(node)
    if not truncates.value:
        return Result(node, Verdict.PASS, "Prefill does not truncate prompts.")
    if role(node) is None:
        return role_unknown(node)
    summary = (
        "Prefill may truncate a prompt that decode reserved in full. Decode then reads slots that "
        "other requests left behind, and answers with HTTP 200."
    )
    remedy = "Remove --allow-auto-truncate from both roles. No release makes it safe."
    return Result(node, Verdict.FAIL, summary, remedy, [truncates.at])


RULE = Rule(
    "truncated-transfer",
    Severity.CRITICAL,
    check,
    "There is no SGLang prefill node among the inputs.",
)
