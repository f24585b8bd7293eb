"""`cross-canary`: one account's marker must never appear in a reply to another."""

from itertools import pairwise
from typing import NotRequired, TypedDict

from kvfence.audit.evidence import Leak, describe_leak
from kvfence.audit.history import History
from kvfence.audit.inconclusive import SEE_LOGS, Inconclusive, untested_lengths, why_sweep_unclear
from kvfence.audit.length_schedule import fill_requests
from kvfence.audit.lengths import LengthResult, longest_answered, sort_lengths
from kvfence.audit.markers import MARKER_WORDS, false_match_chance
from kvfence.audit.probes.probe import Phase, Probe, Sizes, Stages
from kvfence.audit.records import Step
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import together
from kvfence.audit.sweep import LengthSweep
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Route

SHORT_BURST = 3
LONG_BURST = 2


class CanaryEvidence(TypedDict):
    control_passed: bool
    replies_searched: int
    tokens_filled: int
    false_match_chance: float
    leaks: NotRequired[list[Leak]]


def plan(size: Sizes) -> Stages:
    fills = []
    for proven, aim in pairwise([size.short, *size.sweep]):
        fills += [proven] * fill_requests(aim, proven, size.context, size.options.pool_tokens)
    yield "fill the pool before each length", fills
    long = [size.longest] * 2 * LONG_BURST if size.options.disruptive else []
    yield "concurrent requests", [size.short] * (2 * SHORT_BURST + 2) + long


async def send(session: RouteSession) -> None:
    if not (sweep := await session.sweep()):
        return
    disruptive = sweep.sender.runner.options.disruptive
    if disruptive:
        await sweep.provoke_leak()
    lengths = sweep.lengths
    if any(n.outcome.faulty for n in lengths):
        return  # the route cannot pass, and load would only add to the harm
    await sweep.sender.ask_blind(Step.BLIND)
    await _burst(sweep, lengths[0].tokens, SHORT_BURST, blind=True)
    if disruptive:
        await _burst(sweep, longest_answered(lengths).aim, LONG_BURST, blind=False)


async def _burst(sweep: LengthSweep, tokens: int, pairs: int, blind: bool) -> None:
    """Both accounts at once, so that their requests share batches and pages change hands."""
    sender = sweep.sender
    # An engine may well take them one after another.
    timeout = 2 * pairs * sender.runner.timeout(sender.profile.route, tokens)
    requests = [sender.ask_blind(Step.CONCURRENT, timeout)] if blind else []
    for _ in range(pairs):
        requests.append(sender.fill(tokens, Step.CONCURRENT, timeout))
        requests.append(sender.ask(Step.CONCURRENT, tokens, timeout))
    await together(requests)


def judge(history: History, route: Route) -> Finding:
    exchanges = history.exchanges(route)
    lengths = sort_lengths(history, route)
    chance = false_match_chance(sum(e.comparisons for e in exchanges))
    evidence: CanaryEvidence = {
        "control_passed": bool(lengths),
        "replies_searched": sum(e.ok for e in exchanges),
        "tokens_filled": sum(e.sent_tokens for e in history.exchanges(route, Step.FILL) if e.ok),
        "false_match_chance": chance,
    }
    untested = untested_lengths(history, route, lengths)
    if leaks := [e for e in exchanges if e.crossings]:
        evidence["leaks"] = [describe_leak(e) for e in leaks]
        leak = max(evidence["leaks"], key=lambda leak: len(leak["fragment"].split()))
        whole = len(leak["fragment"].split()) == MARKER_WORDS
        summary = (
            f"Account {leak['reader']}'s reply to a prompt of {leak['prompt_tokens']:,} tokens held"
            f" {'' if whole else 'part of '}account {leak['owner']}'s marker"
            f' "{leak["fragment"]}". The chance of a false match is below {chance:.0e}.'
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested)
    if not history.header.disruptive:
        untested.append("concurrent long prompts (they need --disruptive)")
    if why := _why_unclear(history, route, lengths):
        summary = f"No marker crossed accounts, but that does not clear the route. {why.summary}"
        return PROBE.finding(route, Verdict.INCONCLUSIVE, summary, evidence, untested, why.remedy)
    summary = (
        f"No marker crossed accounts in {evidence['replies_searched']} replies, to prompts of up to"
        f" {longest_answered(lengths).tokens:,} tokens. The model repeated its own."
    )
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested)


def _why_unclear(
    history: History, route: Route, lengths: list[LengthResult]
) -> Inconclusive | None:
    if any(e.foreign for e in history.exchanges(route)):
        return Inconclusive(
            "A reply held a marker from another request of the same account.",
            "Run with --disruptive, and with --pool-tokens if the pool is far above the context.",
        )
    concurrent = history.exchanges(route, Step.CONCURRENT)
    for e in concurrent:
        if not e.ok and e.ending is not Ending.CANCELLED:
            return Inconclusive(f"A concurrent request got no answer ({e.problem}).", SEE_LOGS)
    if why := why_sweep_unclear(history, PROBE.id, route, lengths):
        return why
    if not any(e.ok for e in history.exchanges(route, Step.FILL)):
        return Inconclusive("No marker was planted.", SEE_LOGS)
    for aim in {e.aim for e in concurrent if e.aim} or {0}:
        if not any(e.recalls("tail") for e in concurrent if e.aim == aim):
            return Inconclusive(
                f"No concurrent reply at {aim:,} tokens held its own marker.", SEE_LOGS
            )
    if not any(e.recalls("fill") for e in concurrent):
        return Inconclusive(
            "No concurrent reply to the first account held its own marker.", SEE_LOGS
        )
    return None


PROBE = Probe[CanaryEvidence](
    id="cross-canary",
    severity=Severity.CRITICAL,
    plan=plan,
    send=send,
    judge=judge,
    phase=Phase.SWEEP,
    explanation=Explanation(
        title="One account's marker appears in a reply to another",
        text="""
        Before each length of the sweep, account A fills the KV pool with one marker: 1.25 times the
        context, in up to ten prompts shorter than one that has worked. Account B then sends the
        sweep's prompt. B also asks for a marker without giving one, and last both send short
        prompts at once. `--disruptive` adds the longest prompts at once, and up to three refills at
        a length that reads stale pages.

        **Passes** only if every length was answered or refused, and both accounts got their own
        markers back. A hang or truncation with no foreign marker is inconclusive.

        **Costs** 50 to 110 requests and about 20 times the context length, sweep included.

        **Cannot see** stale pages that hold none of A's text, though `length-boundary` still fails
        on them. On a busy engine, or a pool far above the context, give `--pool-tokens` to write
        more.
        """,
        remedy="""
        Treat this as a data breach, and keep prompts below the leaking length until it is fixed.
        Make every prefill pool larger than the context length. On SGLang, upgrade to 0.5.23 or
        later; salts do not help.
        """,
        controls=("AIS-05", "AIS-10", "AIS-14", "CCC-02", "DSP-17", "I&S-06", "STA-16"),
        threats=("stale-pages",),
        questions=("reused-memory",),
        clauses=("integrity",),
        order=10,
    ),
)
