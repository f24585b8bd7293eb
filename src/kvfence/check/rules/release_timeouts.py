"""Holds that ran out before prefill acknowledged."""

from collections.abc import Iterator
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import EventKind, Origin, Program, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.deferred_release import HOLD
from kvfence.check.rules.helpers.guard import enforces
from kvfence.check.rules.helpers.nodes import engines, events, role
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_COUNTER = "sglang:decode_deferred_kv_release_total"
_UNGUARDED_THEN = " These were SGLang's own holds, and the guard that runs now cannot undo that."


class TimeoutDetail(TypedDict):
    timeouts: float


def check(inventory: Inventory) -> Iterator[Result]:
    for node in engines(inventory, Program.SGLANG):
        runs = node.runs
        logged = [event for run in runs for event in events(run, EventKind.RELEASE_TIMEOUT)]
        counted = node.counters.get(f"{_COUNTER}{{outcome=timeout}}")
        # The counter has no series until a hold ends; the gauge beside it shows that it exists.
        measured = any("decode_deferred_kv_release" in name for name in node.counters)
        if logged or (counted and counted.value > 0):
            yield Fail(
                node,
                "Held pages were released by timeout, with no acknowledgement. A write that was "
                "still under way has landed in another request's pages."
                + (_UNGUARDED_THEN if enforces(node, "quarantine") else ""),
                f"Find the prefill node that stalled or died, raise {HOLD}, and alert on "
                f'{_COUNTER}{{outcome="timeout"}}.',
                [
                    logged[0].at if logged else None,
                    counted.at if counted and counted.value else None,
                ],
                detail=TimeoutDetail(timeouts=max(len(logged), counted.value if counted else 0)),
            )
        elif role(node) in (Role.PREFILL, Role.SINGLE):
            continue
        elif not measured and any(run.events_left_out for run in runs):
            summary = "The log has more events than are kept, so a timeout may be missing."
            yield Inconclusive(node, summary, "Split the log and check each part.")
        elif measured or (Origin.LOG in node.origins and role(node)):
            summary = "No hold is recorded as timed out."
            yield Pass(
                node, summary, untested=("whether pages are held at all (deferred-release)",)
            )


RULE = Rule(
    "release-timeouts",
    Severity.HIGH,
    check,
    Explanation(
        title="Held pages are released by timeout, not by acknowledgement",
        text="""
        SGLang holds an aborted request's pages until prefill acknowledges. If the hold times out,
        it reuses them although prefill may still write to them. The rule looks for timeouts in
        decode's log and in `sglang:decode_deferred_kv_release_total`, and is skipped if it has
        neither.

        A running guard does not clear this finding. The guard turns SGLang's holds off, so one that
        timed out dates from before the guard.
        """,
        remedy="Find the stalled or dead prefill node, lengthen the hold, and alert on "
        '`outcome="timeout"`.',
        controls=("AIS-14", "DSP-10"),
        threats=("late-writes",),
        order=90,
    ),
    skipped="There is no SGLang decode log or release counter among the inputs.",
)
