"""`abort-race`: a request that is cancelled must not leak into the ones that follow."""

import asyncio
from contextlib import suppress
from math import ceil
from typing import NotRequired, TypedDict

from kvfence.audit import prompts
from kvfence.audit.coverage import smallest_rate
from kvfence.audit.evidence import Leak, describe_leak
from kvfence.audit.history import History
from kvfence.audit.inconclusive import USE_COPYING_MODEL, Inconclusive, stopped_early, unanswered
from kvfence.audit.latency import latency
from kvfence.audit.lengths import longest_safe
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.probes.probe import Phase, Probe, Sizes, Stages
from kvfence.audit.records import Exchange, Label, Step
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import together
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Reply, Route

ID = "abort-race"
MAX_TOKENS = 32_768
WAVE = 4
_MAX_WAVES = 4
# The longer a follower decodes, the longer a late write has to land in it.
_FOLLOWER_TOKENS = 32
# Greedy output differs between batches with no fault at all, so a few lost markers prove nothing.
_UNCLEAR_RACES, _CORRUPT_RACES = 2, 5
_CONTROL, _RACE, _DECODE = "control", "race", "decode"
# A request that is to be cancelled in decode: its prompt, and a reply long enough to interrupt.
_DECODE_PROMPT, _DECODE_REPLY = 200, 512
_POLL_SECONDS = 0.002
_TIMED_CUT = 0.8  # of the time that a whole reply took


class RaceEvidence(TypedDict):
    races: int
    races_attempted: int
    decode_races: int
    smallest_rate: float
    in_flight: int
    workers: int
    replies_searched: int
    races_with_a_lost_marker: int
    leaks: NotRequired[list[Leak]]


def plan(size: Sizes) -> Stages:
    race = [min(size.longest, MAX_TOKENS)] + [size.short] * 2 * WAVE
    yield "cancellations, and what follows them", race * (size.options.races + 1)
    followers = [size.short] * WAVE * ceil(size.options.workers / WAVE)
    yield "cancellations in decode", [_DECODE_PROMPT, *followers] * ceil(size.options.races / 2)


async def send(session: RouteSession) -> None:
    if not (sweep := await session.sweep()):
        return
    runner, sender = session.runner, sweep.sender
    tokens = min(MAX_TOKENS, longest_safe(sweep.lengths))
    control = runner.label(ID, _CONTROL)
    await sender.fill(tokens // 2, Step.WARM, label=control)  # its count sizes the rest
    whole = await sender.fill(tokens, Step.WARM, label=control)
    while whole.ok and whole.lost_attempts:  # a retry may be cached, and so time no prefill
        whole = await sender.fill(tokens, Step.WARM, label=control)
    wave = await _wave(sender, control, tokens)
    if not all(e.ok for e in (whole, *wave)):
        return
    prefill, wave_seconds = latency(whole), max(e.seconds for e in wave)
    for number in range(runner.options.races):
        # Every other race is timed so that the prefill would end while the first wave decodes,
        # which is when a late write shows. The rest leave anywhere in it, or just before the first
        # token, when its pages are on their way to decode.
        late = prefill - runner.random.uniform(0.3, 0.9) * wave_seconds
        anywhere = runner.random.uniform(0.2, 0.9) * prefill
        transfer = runner.random.uniform(0.9, 0.98) * prefill
        aimed = late if late >= 0.2 * prefill else anywhere
        delay = (aimed, anywhere, aimed, transfer)[number % 4]
        await _race(sender, runner.label(ID, _RACE), tokens, delay, prefill)
        if any(e.crossings for e in runner.history.trials(session.route, ID, _RACE)[-1]):
            return
    # A wave's time, scaled up to a longer prompt, is more than that prompt's prefill.
    begun = wave_seconds * (1 + _DECODE_PROMPT / max(1, wave[0].sent_tokens))
    for number in range(ceil(runner.options.races / 2)):
        await _decode_race(sender, runner.label(ID, _DECODE), tokens, begun, not number % 2)
        if any(e.crossings for e in runner.history.trials(session.route, ID, _DECODE)[-1]):
            return


async def _decode_race(
    sender: MarkerSender, label: Label, longest: int, begun: float, blind: bool
) -> None:
    """Leave in mid-reply. What stays behind may show only if the next prompt has no answer.

    With no stream to show it, decode is taken to have `begun` after so many seconds.
    """
    reply, tokens = Reply(), min(_DECODE_PROMPT, longest // 2)
    room = min(_DECODE_REPLY, longest - tokens)
    request = asyncio.ensure_future(
        sender.fill(tokens, Step.ABORT, label=label, max_tokens=room, reply=reply)
    )
    try:
        if not sender.profile.stream:
            await asyncio.wait([request], timeout=begun)
        while sender.profile.stream and not (reply.text or request.done()):
            await asyncio.wait([request], timeout=_POLL_SECONDS)
    finally:
        request.cancel()
        await asyncio.wait([request])
    if not request.cancelled() and (whole := request.result()).ok:  # a halt is passed on
        # It came all at once, as through a proxy that buffers. Leave shortly before the next would.
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMED_CUT * whole.seconds):
                await sender.fill(tokens, Step.ABORT, label=label, max_tokens=room)
    # Enough in a row for round robin to come back to the same worker.
    for _ in range(ceil(sender.runner.options.workers / WAVE)):
        if blind:
            await together(sender.ask_blind(Step.BLIND, label=label) for _ in range(WAVE))
        else:
            await _wave(sender, label, tokens)


async def _race(
    sender: MarkerSender, label: Label, tokens: int, delay: float, prefill: float
) -> None:
    clock = asyncio.get_running_loop().time
    ends = clock() + 1.1 * prefill
    with suppress(TimeoutError):
        async with asyncio.timeout(delay):
            await sender.fill(tokens, Step.ABORT, label=label)
    followers = []
    for _ in range(_MAX_WAVES):
        followers += await _wave(sender, label, tokens)
        if clock() >= ends:
            break
    await asyncio.sleep(max(0.0, ends - clock()))
    if any(_lost(e) for e in followers):
        # The same load with no abort before it shows how often the model loses a marker anyway.
        for _ in range(len(followers) // WAVE):
            await _wave(sender, label, tokens, Step.CALM)


async def _wave(
    sender: MarkerSender, label: Label, behind: int, step: Step = Step.FOLLOW
) -> list[Exchange]:
    """Short marked prompts at once, which may have to wait `behind` so many tokens' prefill."""
    runner, profile = sender.runner, sender.profile

    async def follow() -> Exchange:
        title, phrase = runner.markers.pair(sender.reader.name)
        return await runner.send(
            profile,
            sender.reader,
            step,
            prompts.ask(title, phrase, prompts.FILLER_CYCLE),
            80 + prompts.FILLER_CYCLE,
            given=[title, phrase],
            max_tokens=max(_FOLLOWER_TOKENS, profile.reply_tokens),
            timeout=2 * runner.timeout(profile.route, behind),
            label=label,
        )

    return await together(follow() for _ in range(WAVE))


def _lost(exchange: Exchange) -> bool:
    return exchange.ok and not exchange.recalls("tail")


def _cut_in_decode(exchange: Exchange, stream: bool) -> bool:
    """Whether we left after the first token, if that can be seen, and before the last."""
    too_soon = stream and exchange.cut_in_prefill
    return exchange.ending is Ending.CANCELLED and not (too_soon or exchange.ran_out)


def judge(history: History, route: Route) -> Finding:
    trials = history.trials(route, ID, _RACE)
    races = [t for t in trials if t[0].cut_in_prefill and any(e.step is Step.FOLLOW for e in t)]
    control, sent = history.sent(route, ID, _CONTROL), history.sent(route, ID, _RACE)
    calm = [e for e in control if e.step is Step.FOLLOW] + [e for e in sent if e.step is Step.CALM]
    spoilt = sum(any(_lost(e) for e in race if e.step is Step.FOLLOW) for race in races)
    decoding = history.trials(route, ID, _DECODE)
    cut = [t for t in decoding if _cut_in_decode(t[0], history.served[route].stream)]
    sent += history.sent(route, ID, _DECODE)
    evidence: RaceEvidence = {
        "races": len(races),
        "races_attempted": len(trials),
        "decode_races": len(cut),
        "smallest_rate": smallest_rate(len(races)),
        "in_flight": WAVE,
        "workers": min((len(trial) - 1 for trial in cut), default=1),
        "replies_searched": sum(e.ok and e.step in (Step.FOLLOW, Step.BLIND) for e in sent),
        "races_with_a_lost_marker": spoilt,
    }
    if leaks := [e for e in sent if e.crossings and e.step is not Step.ABORT]:
        evidence["leaks"] = [describe_leak(e) for e in leaks]
        leak = evidence["leaks"][0]
        summary = (
            f"After account {leak['owner']} cancelled a request, account {leak['reader']}'s"
            f' reply held its marker "{leak["fragment"]}" (race {len(trials) + len(decoding)}).'
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence)
    slips = sum(map(_lost, calm))
    if spoilt >= _CORRUPT_RACES and not slips:
        summary = (
            f"After {spoilt} of {len(races)} cancellations a reply lacked its own marker, which"
            f" none of {len(calm)} replies did with no cancellation before it."
        )
        return PROBE.finding(route, Verdict.FAIL, summary, evidence)
    untested = ["rare races: a write that is late by chance can take thousands of tries to show"]
    if not cut:
        untested.append("cancellations in decode: no reply was seen to be cut short")
    why = stopped_early(history, ID, route) or unanswered(control + sent)
    if not why and any(e.foreign for e in control):
        why = Inconclusive(
            "A reply held another request's marker before anything was cancelled.",
            "Run `cross-canary`, fix what it finds, and run the audit again.",
        )
    if not why and 2 * slips >= len(calm):
        why = Inconclusive(
            "The control failed: the model does not repeat a marker that it has just been given.",
            USE_COPYING_MODEL,
        )
    if not why and 2 * len(races) < len(trials):
        why = Inconclusive(
            f"Only {len(races)} of {len(trials)} requests were cancelled before their first token.",
            "Audit from nearer to the endpoint, or with a longer context.",
        )
    if not why and (spoilt >= max(_UNCLEAR_RACES, 2 * slips + 1) or any(e.foreign for e in sent)):
        why = Inconclusive(
            f"After {spoilt} of {len(races)} cancellations a reply lacked its own marker, or held"
            " another request's.",
            "Run again with more --races.",
        )
    if why:
        return PROBE.inconclusive(route, why, evidence, untested)
    summary = (
        f"{len(races)} races tried: no cancelled prompt's marker reached any of the"
        f" {evidence['replies_searched']} replies that followed, {WAVE} at a time. It would have"
        f" seen a leak after {evidence['smallest_rate']:.0%} of cancellations in prefill."
    )
    if cut:
        summary += (
            f" {len(cut)} more requests were cancelled in decode, each followed round"
            f" {evidence['workers']} workers."
        )
    else:
        summary += " It says nothing of cancellations in decode: each reply came all at once."
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested)


PROBE = Probe[RaceEvidence](
    id=ID,
    severity=Severity.CRITICAL,
    plan=plan,
    send=send,
    judge=judge,
    phase=Phase.DISRUPTIVE,
    explanation=Explanation(
        title="Cancelled requests corrupt the ones that follow",
        text="""
        After the sweep come `--races` (12) races. In each, A sends its longest safe prompt, of up
        to 32,768 tokens and full of its marker, and disconnects during prefill, or just before its
        first token, when pages are in transfer. B sends four marked prompts at a time until that
        prefill would have ended. A race counts only if A left before its first token. Half as many
        again follow in which A leaves in mid-reply, and B sends a prompt for each of `--workers`.
        If A's reply comes all at once, A asks again and leaves by the clock. That can show a leak,
        but not clear decode of one, and a pass then says so. The probe can hurt other tenants, so
        it needs `--disruptive`.

        **Fails** if B gets A's marker, or if five races each cost a reply its own marker while the
        same load with no cancellation never does.

        **Costs** one long prompt and 4 to 16 short ones a race, and as many again if a marker is
        lost.

        **Cannot see** a rare race: a transfer must stall at the right moment, so a clean dozen says
        little about millions of requests.
        """,
        remedy="""
        Hold an aborted request's pages until every prefill rank has acknowledged. On SGLang,
        upgrade to 0.5.23 or later. Until then, have your proxy let a request run on when its client
        leaves.
        """,
        controls=("AIS-05", "AIS-10", "AIS-14", "DSP-10", "DSP-17", "I&S-06"),
        threats=("late-writes",),
        questions=("cancelled-requests",),
        clauses=("integrity",),
        order=70,
    ),
)
