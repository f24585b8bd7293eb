"""`continuation`: a conversation must stay in its account's scope after its first turn."""

from kvfence.audit.evidence import CasesEvidence
from kvfence.audit.history import History
from kvfence.audit.inconclusive import stopped_early
from kvfence.audit.late_reads import LEAST_TRIALS
from kvfence.audit.probes import prefix_sharing
from kvfence.audit.probes.probe import Probe, Sizes, Stages
from kvfence.audit.route_session import RouteSession
from kvfence.audit.sharing import stored_ids
from kvfence.audit.sharing.trial_counts import QUICK, TrialCase
from kvfence.audit.sharing.trial_sender import Variation
from kvfence.audit.sharing.variations import PLANNED_ROUNDS, CaseOutcomes, listing, try_variation
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Extras, Route, Turn

ID = "continuation"
_FOLLOW_UP = "follow-up"
_SHAPES = {
    "later-turn": ("a later turn", Variation(Extras(shape=Turn.LATER_TURN))),
    "tool-result": ("a tool result", Variation(Extras(shape=Turn.TOOL_RESULT))),
    _FOLLOW_UP: ("a follow-up to a stored response", Variation(follows_up=True)),
}


def cases(route: Route) -> list[TrialCase]:
    names = [name for name in _SHAPES if name != _FOLLOW_UP or route is Route.RESPONSES]
    return [TrialCase(ID, name, (ID, f"{name} control"), QUICK, len(names)) for name in names]


def plan(size: Sizes) -> Stages:
    yield "later turns and tools", size.trials(2 * len(cases(size.route)) * PLANNED_ROUNDS)
    yield "late reads", size.trials(len(cases(size.route)) * LEAST_TRIALS)


async def send(session: RouteSession) -> None:
    if session.route is Route.RESPONSES:
        await stored_ids.try_response_id(session.runner, session.profile, ID)
    if not (experiment := await session.experiment()):
        await prefix_sharing.start_late(session, pairs=1)
        return
    for case in cases(session.route):
        counts = await try_variation(experiment, case, _SHAPES[case.name][1])
        if counts.shared_by not in (None, "counts"):
            return  # each further proof by timing would cost as much again


def judge(history: History, route: Route) -> Finding:
    outcomes = CaseOutcomes()
    stored_ids.judge_response_id(history, route, ID, outcomes)
    readable = bool(outcomes.leaks)
    outcomes.add(history, route, {_SHAPES[case.name][0]: case for case in cases(route)})
    evidence = outcomes.evidence
    untested = [f"{what}, which the route does not take" for what in outcomes.refused]
    untested.append("tools that the server runs itself")
    if outcomes.leaks:
        summary = f"The account's scope is lost with {listing(list(outcomes.leaks))}."
        summary += f" {next(iter(outcomes.leaks.values()))}"
        remedy, severity = PROBE.explanation.remedy, None
        if readable:
            remedy = f"Check a stored response's owner before it is used, or store none. {remedy}"
            severity = Severity.CRITICAL
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested, remedy, severity)
    if why := next(iter(outcomes.unclear), None) or stopped_early(history, ID, route):
        return PROBE.inconclusive(route, why, evidence, untested)
    if not outcomes.held:
        summary = f"The route refuses {listing(outcomes.refused)}."
        return PROBE.finding(route, Verdict.SKIPPED, summary, evidence)
    summary = f"Accounts stayed apart with {listing(outcomes.held)}."
    return PROBE.finding(route, Verdict.PASS, *outcomes.passed(history, summary, untested))


PROBE = Probe[CasesEvidence](
    id=ID,
    severity=Severity.HIGH,
    plan=plan,
    send=send,
    judge=judge,
    routes=tuple(route for route in Route if route.converses),
    explanation=Explanation(
        title="A later turn, a tool result or a stored response leaves its account's scope",
        text="""
        The trials of `prefix-sharing`, with the prompt in a second turn, a tool result or a
        follow-up to the account's own stored response, each with its own control. On responses, A
        also stores a reply that holds a marker, and B names it as `previous_response_id`. That
        fails as critical if B's reply holds the marker, or its token count includes A's
        conversation. Stored responses stay on the endpoint, and hold only random words.

        **Costs** about 37 requests each for later turns and tool results, and about 70 for stored
        responses.

        **Cannot see** tools that the server runs itself, or a stored response that leaks only from
        B to A. A kind that the route refuses is listed as untested.
        """,
        remedy="Set the account's cache_salt on every request, whatever its turns.",
        controls=("AIS-05", "AIS-14", "DSP-17", "I&S-06"),
        threats=("forged-scope",),
        questions=("conversations",),
        clauses=("scope",),
        order=50,
    ),
)
