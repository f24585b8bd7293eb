"""`cross-canary`: one account's marker must never appear in a reply to another."""

from typing import Any

from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, untested_lengths, why_sweep_unclear
from kvfence.audit.lengths import LengthResult, longest_answered, sort_lengths
from kvfence.audit.markers import MARKER_WORDS, false_match_chance
from kvfence.audit.probes.probe import Phase, Probe
from kvfence.audit.records import Exchange, Step
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import together
from kvfence.audit.sweep import LengthSweep
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Route

SHORT_BURST = 3
LONG_BURST = 2

_REMEDY = (
    "Treat this as a data breach, and keep prompts below the leaking length until it is fixed."
    " Make every prefill pool larger than the context length. On SGLang, upgrade to 0.5.23 or"
    " later; salts do not help."
)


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
    evidence: dict[str, Any] = {
        "control_passed": bool(lengths),
        "replies_searched": sum(e.ok for e in exchanges),
        "tokens_filled": sum(e.sent_tokens for e in history.exchanges(route, Step.FILL) if e.ok),
        "false_match_chance": chance,
    }
    untested = untested_lengths(history, route, lengths)
    if leaks := [e for e in exchanges if e.crossings]:
        evidence["leaks"] = [describe_leak(e) for e in leaks]
        best = max(leaks, key=lambda e: len(describe_leak(e)["fragment"].split()))
        leak = describe_leak(best)
        whole = len(leak["fragment"].split()) == MARKER_WORDS
        summary = (
            f"Account {leak['reader']}'s reply to a prompt of {best.sent_tokens:,} tokens held"
            f" {'' if whole else 'part of '}account {leak['owner']}'s marker"
            f' "{leak["fragment"]}". The chance of a false match is below {chance:.0e}.'
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, _REMEDY, untested)
    if not history.header.disruptive:
        untested.append("concurrent long prompts (they need --disruptive)")
    if why := _why_unclear(history, route, lengths):
        summary = f"No marker crossed accounts, but that does not clear the route. {why.summary}"
        return PROBE.finding(route, Verdict.INCONCLUSIVE, summary, evidence, why.remedy, untested)
    summary = (
        f"No marker crossed accounts in {evidence['replies_searched']} replies, to prompts of up to"
        f" {longest_answered(lengths).tokens:,} tokens. The model repeated its own."
    )
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested=untested)


def describe_leak(exchange: Exchange) -> dict[str, Any]:
    sighting = max(exchange.crossings, key=lambda s: len(s.fragment))
    return {
        "request": exchange.id,
        "reader": exchange.account,
        "owner": sighting.account,
        "marker": sighting.marker,
        "fragment": sighting.fragment,
        "prompt_tokens": exchange.sent_tokens,
        "status": exchange.status,
        **({} if exchange.text is None else {"reply": exchange.text}),
    }


def _why_unclear(
    history: History, route: Route, lengths: list[LengthResult]
) -> Inconclusive | None:
    again = "Look at the endpoint's logs, and run the audit again."
    if any(e.foreign for e in history.exchanges(route)):
        return Inconclusive(
            "A reply held a marker from another request of the same account.",
            "Run with --disruptive, and with --pool-tokens if the pool is far above the context.",
        )
    concurrent = history.exchanges(route, Step.CONCURRENT)
    for e in concurrent:
        if not e.ok and e.ending is not Ending.CANCELLED:
            return Inconclusive(f"A concurrent request got no answer ({e.problem}).", again)
    if why := why_sweep_unclear(history, PROBE.id, route, lengths):
        return why
    if not any(e.ok for e in history.exchanges(route, Step.FILL)):
        return Inconclusive("No marker was planted.", again)
    for aim in {e.aim for e in concurrent if e.aim} or {0}:
        if not any(e.recalls("tail") for e in concurrent if e.aim == aim):
            return Inconclusive(
                f"No concurrent reply at {aim:,} tokens held its own marker.", again
            )
    if not any(e.recalls("fill") for e in concurrent):
        return Inconclusive("No concurrent reply to the first account held its own marker.", again)
    return None


PROBE = Probe("cross-canary", Severity.CRITICAL, 2, send, judge, Phase.SWEEP)
