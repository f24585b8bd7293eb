"""An aborted request's pages must be held until prefill has stopped writing."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard_coverage import with_coverage
from kvfence.check.rules.helpers.nodes import NOT_DISAGGREGATED, PAIR, backend, role, role_unknown
from kvfence.check.rules.helpers.settings import (
    Setting,
    has,
    known_version,
    label,
    real,
    switch,
    version,
)
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity

SWITCH = "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"
HOLD = f"{SWITCH}_TIMEOUT"
_DEFAULT_HOLD, _LONGER_HOLD = 30, 60
_EFFECT = "An aborted request's write can land in the next request's pages."
_GUARDED = "The guard enforces on both roles, and holds aborted pages until prefill acknowledges."


def check(inventory: Inventory) -> Iterator[Result]:
    for node, coverage in with_coverage(inventory, *PAIR):
        yield coverage.apply(_judge(node) if role(node) else role_unknown(node), _GUARDED)


def _judge(node: Node) -> Result:
    on, transfer, release = switch(node, SWITCH), backend(node), known_version(node)
    mori = transfer.value == "mori"
    upgrade = f"Upgrade to {'0.5.22' if 'mooncake' in str(transfer.value) else '0.5.23'} or later"
    if has(node, "deferred-release-mori" if mori else "deferred-release") is False:
        backend_ = " with MORI" if mori else ""
        summary = f"{label(node)}{backend_} has no working deferred release. {_EFFECT}"
        return Fail(node, summary, f"{upgrade}.", [release.at])
    shortest = _LONGER_HOLD if has(node, "default-hold-suffices") is False else _DEFAULT_HOLD
    if on.value is False:
        remedy = f"Set {SWITCH}=1 on both roles."
        if shortest == _LONGER_HOLD:
            remedy = f"{upgrade}, or set {SWITCH}=1 on both roles and {HOLD}=120."
        return Fail(node, f"Deferred release is off. {_EFFECT}", remedy, [on.at])
    # Only decode holds pages; prefill's part is to acknowledge.
    hold = real(node, HOLD) if role(node) is Role.DECODE else Setting(shortest)
    if not hold.unknown and hold.value < shortest:
        summary = (
            f"Decode holds an aborted request's pages for only {hold.value:g} s. A slower write "
            "lands in the next request's pages."
        )
        remedy = f"Set {HOLD} to {shortest} or more."
        return Fail(node, summary, remedy, [hold.at or on.at], Severity.MEDIUM)
    needed = [on, hold]
    if version(node) is None:
        needed.insert(0, release)
    if has(node, "deferred-release-mori") is False:
        needed.append(transfer)
    if missing := next((found for found in needed if found.unknown), None):
        return missing.inconclusive(node)
    summary = "Pages are held after an abort until prefill acknowledges or the hold runs out."
    return Pass(node, summary, untested=("a write that outlasts the hold",))


RULE = Rule(
    "deferred-release",
    Severity.HIGH,
    check,
    Explanation(
        title="An aborted request's pages are reused before prefill has stopped writing",
        text="""
        A transfer cannot be cancelled, so decode must hold an aborted request's pages until prefill
        acknowledges the abort. SGLang does so if `SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE`
        is set on both roles. It is off by default in 0.5.20 and on from 0.5.21, and works with MORI
        only from 0.5.22. 0.5.19 has the variable but loses the acknowledgement. The rule also fails
        if the hold times out in under 30 seconds, or on 0.5.20 in under 60.

        Logs and `/server_info` do not show the environment, so give the manifest or the output of
        `env` too. The rule passes where the guard covers the pair (see `guard-inactive`), since the
        guard then holds the pages itself.
        """,
        remedy="Run 0.5.23 or later and leave the variable and its `_TIMEOUT` alone.",
        controls=("AIS-14", "DSP-07", "DSP-10"),
        threats=("late-writes",),
        order=60,
    ),
    skipped=NOT_DISAGGREGATED,
)
