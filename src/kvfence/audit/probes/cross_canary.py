"""`cross-canary`: one account's marker must never appear in a reply to another."""

from itertools import pairwise
from typing import NotRequired, TypedDict

from kvfence.audit import canaries, places
from kvfence.audit.canaries import LONG_BURST, SHORT_BURST
from kvfence.audit.coverage import (
    load_requests,
    smallest_rate,
    tries_for_both_rows,
    tries_for_workers,
    which_workers,
    workers_reached,
)
from kvfence.audit.evidence import Leak, describe_leak
from kvfence.audit.history import History
from kvfence.audit.inconclusive import (
    SEE_LOGS,
    Inconclusive,
    unanswered,
    untested_lengths,
    why_sweep_unclear,
)
from kvfence.audit.length_schedule import fill_requests, planting
from kvfence.audit.lengths import TRIES, LengthResult, longest_answered, longest_safe, sort_lengths
from kvfence.audit.markers import MARKER_WORDS, false_match_chance
from kvfence.audit.probes.probe import Phase, Probe, Sizes, Stages
from kvfence.audit.records import Exchange, Omitted, Step
from kvfence.audit.route_session import RouteSession
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Route


class Reach(TypedDict, total=False):
    """What the probe could have seen, in 99 audits of 100."""

    smallest_rate: float
    in_flight: int
    workers: int
    places: list[str]
    longest_hit_tokens: int


class CanaryEvidence(Reach):
    control_passed: bool
    replies_searched: int
    tokens_filled: int
    false_match_chance: float
    leaks: NotRequired[list[Leak]]


def plan(size: Sizes) -> Stages:
    options, longest = size.options, size.longest
    fills = []
    for proven, aim in pairwise([size.short, *size.sweep]):
        fills += [proven] * fill_requests(aim, proven, size.context, options.pool_tokens)
    yield "fill the pool before each length", fills
    yield "a marker on every worker", [planting(longest)] * tries_for_workers(options.workers)
    brief, count = size.short // 2, len(places.PLACES[size.route])
    full = brief + count * places.TOKENS_PER_PLACE // 2
    row = tries_for_both_rows(options.workers)
    rows = [full, full, full, brief] * row
    yield "markers outside the user's text", [brief] * 2 * count + rows
    spread, newer = canaries.prefix_sizes(longest)
    evicting = [longest] * canaries.eviction_requests(longest, options)
    yield "hits on its own prefixes", [spread] * 3 * row + [newer] * 4 + [longest // 2, *evicting]
    long = [longest] * 2 * LONG_BURST if options.disruptive else []
    load = [brief] * load_requests(*options.load)
    yield "concurrent requests", [size.short] * (2 * SHORT_BURST + 2) + load + long


async def send(session: RouteSession) -> None:
    if not (sweep := await session.sweep()):
        return
    runner, sender = session.runner, sweep.sender
    if runner.options.disruptive:
        await sweep.provoke_leak()
    lengths = sweep.lengths
    if any(n.outcome.faulty for n in lengths):
        return  # the route cannot pass, and load would only add to the harm
    await sender.ask_blind(Step.BLIND)
    await canaries.burst(sender, lengths[0].tokens, SHORT_BURST, blind=True)
    prefixes = canaries.OwnPrefixes(sender, longest_safe(lengths))
    await prefixes.prime()
    await canaries.sustain_load(sender)
    for place in await places.plant_and_ask(sender):
        runner.record(Omitted(probe=PROBE.id, route=session.route, what=place))
    await prefixes.hit()
    if runner.options.disruptive:
        await canaries.burst(sender, longest_answered(lengths).aim, LONG_BURST, blind=False)


def leaks_on(history: History, route: Route) -> list[Exchange]:
    """The replies that held another account's marker, whichever probe asked for them.

    Failing those, replies of a route under load that held another request's. Other probes ask
    for an account's own earlier text on purpose, so theirs do not count here.
    """
    accounts = history.header.accounts
    crossed = [e for e in _sent(history, route) if any(s.account in accounts for s in e.crossings)]
    if crossed or route not in history.loads:
        return crossed
    return [e for e in history.exchanges(route) if e.foreign]


def _sent(history: History, route: Route) -> list[Exchange]:
    return [e for e in history.records if isinstance(e, Exchange) and e.route is route]


def judge(history: History, route: Route) -> Finding:
    exchanges = _sent(history, route)
    lengths = sort_lengths(history, route)
    chance = false_match_chance(sum(e.comparisons for e in exchanges))
    evidence: CanaryEvidence = {
        "control_passed": bool(lengths),
        "replies_searched": sum(e.ok for e in exchanges),
        "tokens_filled": sum(e.sent_tokens for e in history.exchanges(route, Step.FILL) if e.ok),
        "false_match_chance": chance,
    }
    untested = untested_lengths(history, route, lengths)
    if leaks := leaks_on(history, route):
        evidence["leaks"] = [describe_leak(e) for e in leaks]
        leak = max(evidence["leaks"], key=lambda leak: len(leak["fragment"].split()))
        whole = len(leak["fragment"].split()) == MARKER_WORDS
        owner = "another request" if leak["owner"] == leak["reader"] else f"account {leak['owner']}"
        summary = (
            f"Account {leak['reader']}'s reply to a prompt of {leak['prompt_tokens']:,} tokens held"
            f" {'' if whole else 'part of '}{owner}'s marker"
            f' "{leak["fragment"]}". The chance of a false match is below {chance:.0e}.'
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested)
    if not history.header.disruptive:
        untested.append("concurrent long prompts (they need --disruptive)")
    if left_out := history.omitted(PROBE.id, route):
        untested.append(f"markers in places that could not be used: {', '.join(left_out)}")
    if why := _why_unclear(history, route, lengths):
        elsewhere = any(leaks_on(history, other) for other in history.served)
        summary = (
            f"No marker crossed {'on this route' if elsewhere else 'accounts'}, but that does not"
            f" clear the route. {why.summary}"
        )
        return PROBE.finding(route, Verdict.INCONCLUSIVE, summary, evidence, untested, why.remedy)
    summary = (
        f"No marker crossed accounts in {evidence['replies_searched']} replies, to prompts of up to"
        f" {longest_answered(lengths).tokens:,} tokens. The model repeated its own."
    )
    if route in history.loads:  # older histories have none
        reach = _reach(history, route, lengths)
        evidence = {**evidence, **reach}
        summary += (
            f" It would have seen {reach['smallest_rate']:.1%} of replies mixed up with"
            f" {reach['in_flight']} in flight, or a leak on {which_workers(reach['workers'])}."
        )
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested)


def _reach(history: History, route: Route, lengths: list[LengthResult]) -> Reach:
    left_out = history.omitted(PROBE.id, route)
    hits = history.exchanges(route, Step.HIT)
    return {
        "smallest_rate": _rate_seen(history, route),
        "in_flight": history.loads[route].in_flight,
        "workers": workers_reached(len(longest_answered(lengths).tries)),
        "places": [place for place in places.PLACES[route] if place not in left_out],
        "longest_hit_tokens": max((e.cached_tokens or 0 for e in hits), default=0),
    }


def _rate_seen(history: History, route: Route) -> float:
    """Only a reply that holds its marker would have given a mix-up away."""
    load = [e for e in history.exchanges(route, Step.CONCURRENT) if not e.aim]
    recalled = sum(e.recalls("tail") for e in load)
    return smallest_rate((recalled - history.loads[route].in_flight) // 2)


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
    # An endpoint may turn down a place, but not a prefix that is shorter than it has answered.
    planted = [e for e in history.exchanges(route, Step.PLANT) if not e.turned_down]
    if why := unanswered([*planted, *history.exchanges(route, Step.PRIME, Step.HIT)]):
        return why
    reuses = history.exchanges(route, Step.PRIME, Step.HIT)
    for aim in {e.aim for e in reuses}:  # each prefix has its own control
        misses = [e.step for e in reuses if e.aim == aim and not e.recalls("head")]
        if len(misses) >= TRIES and Step.PRIME not in misses:
            return Inconclusive(
                "Replies lost their own marker once its prefix was reused.", SEE_LOGS
            )
    if route in history.loads and _rate_seen(history, route) > 2 * history.loads[route].rate:
        return Inconclusive("Most concurrent replies lacked their own marker.", SEE_LOGS)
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
        Before each length of the sweep, account A fills the KV pool with one marker: up to 1.25
        times the context, in up to ten prompts shorter than one that has worked. Account B then
        sends the sweep's prompt. The longest is repeated 35 times in a row, which is enough for
        eight `--workers` even behind a balancer that picks at random. Then:

        - Both keep 32 short prompts in flight (`--in-flight`), until 3% of mixed-up replies would
          have shown (`--mixup-rate`).
        - A puts markers in the system and developer prompts, instructions, earlier turns, an
          assistant prefill, tool descriptions, schemas, calls and results, stop sequences, a
          suffix, names and metadata. B asks next, with no answer in its own prompt.
        - B asks about the start of its own prefixes: at once, after A has written beside them, and
          after A has written enough to evict them.

        The places, and a prefix of half the context or 4,096 tokens at most, go in rows of 40 so
        that they reach every worker. A prefix of 90% of the context is sent four times.

        `--disruptive` makes that 64 in flight and 1%. It adds the longest prompts at once, and up
        to three refills at a length that reads stale pages.

        **Fails** on another account's marker in any reply of the audit, whichever probe sent the
        request, and is reported even if it was not asked for. Three of a marker's five words in a
        row count, as do four in order within 20 words, or all five in order with other text
        between them. Every field is searched, tool calls and error bodies too. `false_match_chance`
        bounds the chance that the replies matched by luck.

        **Passes** only if every length was answered or refused, and both accounts got their own
        markers back. A hang or truncation with no foreign marker is inconclusive. A pass gives the
        `smallest_rate`, `in_flight` and `workers` that 99 audits in 100 would catch, and the
        `places` that took a marker.

        **Costs** about 800 requests, most of them short. With the sweep, that is about 90 times a
        long context, or 160 times one of a few thousand tokens.

        **Cannot see** stale pages that hold none of A's text, though `length-boundary` still fails
        on them. On a busy engine, or a pool far above the context, give `--pool-tokens` to write
        more. A balancer that routes by prefix or by account keeps a row on one worker. No marker
        is put in a `response_format`, an image or a file.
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
