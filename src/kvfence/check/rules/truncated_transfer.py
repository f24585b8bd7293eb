"""Prefill cuts a prompt, and decode reads the slots that it never wrote."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard_coverage import with_coverage
from kvfence.check.rules.helpers.nodes import role, role_unknown
from kvfence.check.rules.helpers.settings import switch
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity, Verdict

_GUARDED = "The guard enforces on both roles, so decode refuses a truncated transfer."


def check(inventory: Inventory) -> Iterator[Result]:
    for node, coverage in with_coverage(inventory, Role.PREFILL):
        result = _judge(node)
        yield result if result.verdict is Verdict.PASS else coverage.apply(result, _GUARDED)


def _judge(node: Node) -> Result:
    truncates = switch(node, "allow_auto_truncate")
    if truncates.unknown:
        return truncates.inconclusive(node)
    if not truncates.value:
        return Pass(node, "Prefill does not truncate prompts.")
    if role(node) is None:
        return role_unknown(node)
    summary = (
        "Prefill may truncate a prompt that decode reserved in full. Decode then reads slots that "
        "other requests left behind, and answers with HTTP 200."
    )
    remedy = "Remove --allow-auto-truncate from both roles. No release makes it safe."
    return Fail(node, summary, remedy, [truncates.at])


RULE = Rule(
    "truncated-transfer",
    Severity.CRITICAL,
    check,
    Explanation(
        title="Prefill may truncate a prompt that decode reserved in full",
        text="""
        With `--allow-auto-truncate`, SGLang's prefill cuts a prompt to its own limit. Decode still
        reads all the slots that it reserved, including those never written. This was seen on
        0.5.23, whose error message recommends the flag.

        The rule passes where the guard covers the pair (see `guard-inactive`), since decode then
        refuses a truncated transfer.
        """,
        remedy="Remove the flag from both roles.",
        controls=("AIS-14", "DSP-10", "I&S-02"),
        threats=("stale-pages",),
        order=30,
    ),
    skipped="There is no SGLang prefill node among the inputs.",
)
