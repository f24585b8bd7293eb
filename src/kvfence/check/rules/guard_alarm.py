"""What a guard has found: wrong pages, or more in quarantine than its budget."""

from collections.abc import Iterator

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import EventKind, Node
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import guard_mode, is_on, samples
from kvfence.check.rules.helpers.nodes import engines, events
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity

_CAUSE = "The `kvfence guard` lines in its log give each request and the reason."


def check(inventory: Inventory) -> Iterator[Result]:
    for node in engines(inventory):
        if alarms := [*_violations(node), *_draining(node)]:
            yield from alarms
        elif guard_mode(node) and is_on(node, "tags"):
            yield Pass(node, "The guard reports no wrong pages.")


def _violations(node: Node) -> Iterator[Result]:
    runs = node.runs
    counted = [fact.at for fact in samples(node, "violations_total") if fact.value]
    observed = [e.at for run in runs for e in events(run, EventKind.GUARD_OBSERVED)]
    refused = [e.at for run in runs for e in events(run, EventKind.GUARD_REFUSED)]
    enforcing = "kvfence_guard_active{mode=enforce}" in node.counters
    (refused if enforcing else observed).extend(counted)
    if observed:
        summary = "The guard found requests with wrong pages, and was not set to refuse them."
        remedy = f"Restart the node with KVFENCE_GUARD=enforce. {_CAUSE}"
        yield Fail(node, summary, remedy, observed[:1], Severity.CRITICAL)
    if refused:
        summary = "The guard refused requests with wrong pages. What caused them is still there."
        yield Fail(node, summary, _CAUSE, refused[:1])


def _draining(node: Node) -> Iterator[Result]:
    places = [fact.at for fact in samples(node, "draining") if fact.value]
    if places := places or [event.at for event in events(node, EventKind.GUARD_DRAINING)]:
        summary = "The guard's quarantine is past its budget, so the node takes no new requests."
        remedy = "Restart the node, and find the prefill node that stalled or died."
        yield Fail(node, summary, remedy, places[:1])


RULE = Rule(
    "guard-alarm",
    Severity.MEDIUM,
    check,
    Explanation(
        title="The guard found wrong pages, or is draining",
        text="""
        The guard logs and counts each request whose seal was missing or wrong, whose page was freed
        or given to another request, or whose page changed after it was sealed. The rule fails on
        any of these. In the mode `observe` they were answered anyway, so the finding is critical.
        Requests that were only refused at admission do not count.

        The rule also fails a node that is draining: it takes no new requests, because more of its
        pages are in quarantine than its budget allows.
        """,
        remedy="Run the guard in `enforce`, restart a draining node, and find the cause from the "
        "log's reasons.",
        controls=("AIS-14", "DSP-23"),
        threats=("unnoticed-corruption",),
        questions=("detection",),
        order=130,
    ),
    skipped="The inputs show no guard that follows pages.",
)
