"""Decode's background copy to host memory, which has a late write of its own."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.nodes import NO_DECODE, sglang_in
from kvfence.check.rules.helpers.settings import as_typed, switch
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity

_FLAG = "disaggregation_decode_enable_offload_kvcache"


def check(inventory: Inventory) -> Iterator[Result]:
    for node in sglang_in(inventory, Role.DECODE):
        offloads = switch(node, _FLAG)
        if offloads.unknown:
            yield offloads.inconclusive(node)
        elif offloads.value:
            summary = (
                "Decode offloads pages to host memory. That copy can race with their reuse by "
                "another request."
            )
            yield Fail(node, summary, f"Remove {as_typed(_FLAG)}.", [offloads.at])
        else:
            yield Pass(node, "Decode does not offload its pages.")


RULE = Rule(
    "decode-offload",
    Severity.MEDIUM,
    check,
    Explanation(
        title="Decode's offload to host memory can race with the reuse of its pages",
        text="""
        `--disaggregation-decode-enable-offload-kvcache` copies decode's pages in the background.
        That copy can race with their reuse by another request, as a late write does. The rule fails
        wherever the flag is on, since no release is known to be safe.
        """,
        remedy="Remove the flag, or waive the finding once you have tested your release.",
        controls=("AIS-14",),
        threats=("late-writes",),
        order=80,
    ),
    skipped=NO_DECODE,
)
