"""The requests in a prefill log that were answered from stale pages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Event, EventKind, Node, Origin, Program, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard import guarded, logged
from kvfence.check.rules.helpers.guard_coverage import NEVER_RUN, guarded_between, guarded_by_log
from kvfence.check.rules.helpers.nodes import engines, events, role, role_unknown
from kvfence.check.rules.helpers.settings import has, switch, version
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity

_NO_TRACE = "late writes, which leave no trace"
_EXAMPLES = 3

# Also a node's detail in a pass: the time that its log covers.
Window = TypedDict("Window", {"from": str | None, "to": str | None})


class ExposedRequest(TypedDict):
    time: str | None
    id: str | None
    tokens: int | None


class ExposureEvidence(TypedDict):
    window: Window
    requests: list[ExposedRequest]


class ExposureDetail(TypedDict, total=False):
    requests: int  # in a failure
    rejections: int  # where the version is unknown


def check(inventory: Inventory) -> Iterator[Result]:
    exposed = []
    unread = {item.at.file: item for item in reversed(inventory.unread) if item.may_be_log}
    for file, item in reversed(unread.items()):
        summary = "A log, or a part of one, was not read. It may show a rejected prompt."
        place = Node(f"{file}:{item.at.line}", item.at, set())
        yield Inconclusive(place, summary, item.remedy)
    for deployment in inventory.deployments:
        nodes = list(engines(Inventory([deployment]), Program.SGLANG))
        decodes = [node for node in nodes if role(node) in (Role.DECODE, None)]
        for node in (node for node in nodes if Origin.LOG in node.origins):
            stale, others = _read(node, decodes)
            partial = any(run.at.file in unread for run in node.runs)
            yield from (r for r in others if not (partial and isinstance(r, Pass)))
            exposed += [(node, stale)] if stale else []
    yield from _failures(exposed)


def _read(node: Node, decodes: list[Node]) -> tuple[list[Event], list[Result]]:
    """The requests in a node's log that were exposed, and its doubts or its pass."""
    stale: list[Event] = []
    doubts: list[Result] = []
    refused = 0
    runs = [run for run in node.runs if _role(run, node) in (Role.PREFILL, None)]
    for run in runs:
        suspect, prefills = _suspect(run), _role(run, node) is Role.PREFILL
        if suspect and prefills and guarded_by_log(run):
            if _decode_guarded(decodes, run, suspect):
                refused += len(suspect)
                doubts += [_unplaced(node, e) for e in events(run, EventKind.UNREAD_REJECTION)[:1]]
                continue
            if set(logged(run, "admission")) == {"1"}:
                doubts.append(_half_guarded(node, suspect[0]))
                continue
        if doubt := _doubt(node, run, suspect):
            doubts.append(doubt)
        if prefills:
            stale += (e for e in suspect if version(run) or e.kind is EventKind.TRUNCATED)
    if not (stale or doubts) and (event := _masked(runs)):
        doubts.append(_two_engines(node, event))
    if stale or doubts or not any(_role(run, node) for run in runs):
        return stale, doubts
    summary = "The prefill log shows no rejected or truncated prompt that went on to decode."
    untested: tuple[str, ...] = (_NO_TRACE, "any time outside the log")
    if refused:
        summary += " Those that it has came while the guard enforced on both roles."
        untested += (NEVER_RUN,)
    detail: Window = {"from": runs[0].started, "to": runs[-1].last_seen}
    return [], [Pass(node, summary, untested=untested, detail=detail)]


def _decode_guarded(decodes: list[Node], run: Node, suspect: list[Event]) -> bool:
    times = [event.time or "" for event in suspect]
    start, end = min(times), max(times)
    if run.events_left_out:  # those are later than any that was kept
        end = max(end, run.last_seen or "")
    unseen = any(r.may_overlap and not guarded_by_log(r) for node in decodes for r in node.runs)
    return bool(decodes) and not unseen and all(guarded_between(n, start, end) for n in decodes)


def _masked(runs: list[Node]) -> Event | None:
    """An event that is harmless in its run, but not if an earlier engine in the file wrote it."""
    harmful: set[tuple[str, EventKind]] = set()
    for run in runs:
        if event := next((e for e in run.events if (e.at.file, e.kind) in harmful), None):
            return event
        if run.may_overlap and not guarded_by_log(run):
            harmful.add((run.at.file, EventKind.TRUNCATED))
            if not has(run, "rejection-stops-decode"):
                harmful.add((run.at.file, EventKind.REJECTED))
    return None


def _two_engines(node: Node, event: Event) -> Result:
    summary = (
        "A prompt was rejected or truncated after a second start-up in a log that names no pod. "
        "If the first engine was still running and wrote that line, it may have leaked."
    )
    remedy = "Give each engine's log as its own file. If this was a restart, split the log there."
    return Inconclusive(node, summary, remedy, [event.at])


def _unplaced(node: Node, event: Event) -> Result:
    summary = (
        "A line tells of a rejected or truncated prompt, but its form is unknown, or it may be "
        "another engine's."
    )
    remedy = "Read that line. Give each node's log as its own file, as the engine wrote it."
    return Inconclusive(node, summary, remedy, [event.at])


def _half_guarded(node: Node, first: Event) -> Result:
    summary = (
        "Prefill rejected or truncated prompts while its guard enforced, but no log shows a guard "
        "on every decode node at that time."
    )
    remedy = "Add each decode node's log of that time, from its start-up on, one run to a file."
    return Inconclusive(node, summary, remedy, [first.at])


def _role(run: Node, node: Node) -> Role | None:
    """A log that begins in the middle of a run does not state that run's role."""
    return role(run) or role(node)


def _suspect(run: Node) -> list[Event]:
    # To 0.5.23 the truncation line also comes for a prompt of just the limit, which is not cut.
    cut = [e for e in events(run, EventKind.TRUNCATED) if not (e.tokens and e.tokens == e.limit)]
    return cut if has(run, "rejection-stops-decode") else cut + events(run, EventKind.REJECTED)


def _doubt(node: Node, run: Node, suspect: list[Event]) -> Result | None:
    if suspect and _role(run, node) is None:
        return replace(role_unknown(node), at=[suspect[0].at])
    rejected = [event for event in suspect if event.kind is EventKind.REJECTED]
    if rejected and version(run) is None:
        return Inconclusive(
            node,
            "Prefill rejected prompts, and the version that it ran is unknown. Before SGLang "
            "0.5.20 each of them was answered from other requests' pages.",
            "Give the version that wrote this log with --engine-version, and one run at a time "
            "if it changed.",
            [rejected[0].at],
            detail=ExposureDetail(rejections=len(rejected)),
        )
    harmless = (
        has(run, "rejection-stops-decode") and switch(run, "allow_auto_truncate").value is False
    )
    if (unread := events(run, EventKind.UNREAD_REJECTION)) and not harmless and not suspect:
        return _unplaced(node, unread[0])
    if run.events_left_out and not harmless:
        summary = "The log has more events than are kept, so some requests may be missing."
        return Inconclusive(node, summary, "Split the log and check each part.")
    return None


def _failures(exposed: list[tuple[Node, list[Event]]]) -> Iterator[Result]:
    """One finding for all nodes: it is one incident, with one list of requests."""
    every = sorted((e for _, stale in exposed for e in stale), key=lambda e: e.time or "")
    times = [event.time for event in every if event.time]
    evidence: ExposureEvidence = {
        "window": {"from": min(times, default=None), "to": max(times, default=None)},
        "requests": [{"time": e.time, "id": e.request_id, "tokens": e.tokens} for e in every],
    }
    when = f" between {times[0]} and {times[-1]}" if times else ""
    summary = (
        f"{len(every):,} {'request' if len(every) == 1 else 'requests'}{when} went on to decode "
        "after prefill had rejected or truncated the prompt, and read other requests' pages. An id "
        "names the reader, not the victim. Late writes leave no trace."
    )
    if any(guarded(node) for node, _ in exposed):
        summary += (
            " The guard that runs now is not seen to have covered them, and cannot undo this."
        )
    remedy = (
        "Find the replies by the times and ids in evidence.requests (--format json), and notify "
        "the customers whom the decode nodes had served before them. Then run 0.5.23 or later, "
        "without --allow-auto-truncate."
    )
    for node, stale in exposed:
        places = [event.at for event in stale[:_EXAMPLES]]
        detail = ExposureDetail(requests=len(stale))
        yield Fail(node, summary, remedy, places, evidence=evidence, detail=detail)


RULE = Rule(
    "past-exposure",
    Severity.CRITICAL,
    check,
    Explanation(
        title="A log shows a rejected or truncated prompt that went on to decode",
        text="""
        The rule reads every run in each SGLang prefill log. It reports each truncated prompt, and
        before 0.5.20 each rejected one. `evidence.requests` gives their times, ids and lengths, and
        `evidence.window` the first and last time, in the log's own zone.

        Each id is of a request that read stale pages. The log does not show whose text was in them.
        Late writes are not logged, so a pass says nothing of those, nor of any time outside the
        log.

        A rejection that cannot be read, or tied to one node, makes the rule inconclusive. So does
        a log that was not read, such as one in base64, in an archive or saved as a page.

        Turning the guard on later does not clear a prompt. The logs of prefill and of every decode
        node must show that it was enforcing at that time, on a release on which it was tried. The
        logs' clocks are assumed to agree. If prefill's guard had admission on and no log shows
        decode's guard, the rule is inconclusive.
        """,
        remedy="Find those replies, and tell the customers whom the decode nodes had served "
        "before them.",
        controls=("DSP-17", "TVM-03"),
        threats=("stale-pages",),
        order=50,
    ),
    skipped="There is no SGLang prefill log among the inputs. To look for past leaks, add each "
    "one: `kubectl logs POD > prefill.log`, and again with --previous.",
)
