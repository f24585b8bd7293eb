"""Decode's background copy to host memory, which has a late write of its own."""

from collections.abc import Iterator

from kvfence.check.facts import Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.nodes import sglang_in
from kvfence.check.rules.rule import Result, Rule
from kvfence.check.rules.settings import spelt, switch
from kvfence.findings import Severity, Verdict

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
            yield Result(node, Verdict.FAIL, summary, f"Remove {spelt(_FLAG)}.", [offloads.at])
        else:
            yield Result(node, Verdict.PASS, "Decode does not offload its pages.")


RULE = Rule(
    "decode-offload", Severity.MEDIUM, check, "There is no SGLang decode node among the inputs."
)
