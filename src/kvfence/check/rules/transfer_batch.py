"""A Mooncake batch that is still being written when its pages are reused."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Program, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.nodes import backend, role, role_unknown, sglang_in
from kvfence.check.rules.helpers.settings import Flag, has, known_version, label
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity

# From environ.py.
BOUND = Flag(Program.SGLANG, "SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES", 0, since="0.5.20")
_MOONCAKE = ("mooncake", "mooncake_tcp", "ascend")  # Ascend's manager is a subclass


def check(inventory: Inventory) -> Iterator[Result]:
    for node in sglang_in(inventory, Role.PREFILL):
        if backend(node).value in (*_MOONCAKE, None):
            yield _judge(node)


def _judge(node: Node) -> Result:
    if has(node, "mooncake-failure-holds"):
        summary = f"{label(node)} holds pages after a failed Mooncake transfer, so needs no bound."
        return Pass(node, summary)
    if role(node) is None:
        return role_unknown(node)
    for needed in (backend(node), known_version(node)):
        if needed.unknown:
            return needed.inconclusive(node)
    effect = "A large transfer that fails can go on writing after its pages are reused."
    if not has(node, "batch-bound"):
        summary = f"{label(node)} cannot bound Mooncake's batch. {effect}"
        return Fail(node, summary, "Upgrade to 0.5.22 or later.", [known_version(node).at])
    bound = BOUND.read(node)
    if bound.unknown:
        return bound.inconclusive(node)
    if bound.value < 1:
        remedy = f"Upgrade to 0.5.22 or later, or set {BOUND} above 0 on prefill."
        return Fail(node, f"Mooncake's batch is unbounded. {effect}", remedy, [bound.at])
    return Pass(node, "Mooncake's batch is bounded.")


RULE = Rule(
    "transfer-batch",
    Severity.MEDIUM,
    check,
    Explanation(
        title="An unbounded Mooncake batch can outlast the hold on its pages",
        text="""
        Before SGLang 0.5.22, a Mooncake transfer that fails can go on writing after its pages are
        reused. From 0.5.20, `SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES` on prefill limits how much
        is in flight. Its default, 0, means no limit.
        """,
        remedy="Run 0.5.22 or later, or set a bound on prefill.",
        controls=("AIS-14", "DSP-10"),
        threats=("late-writes",),
        order=70,
    ),
    skipped="No SGLang prefill node sends with Mooncake.",
)
