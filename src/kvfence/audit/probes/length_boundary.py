"""`length-boundary`: every prompt must be read whole or refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

from kvfence.audit.coverage import which_workers, workers_reached
from kvfence.audit.history import History
from kvfence.audit.inconclusive import (
    Inconclusive,
    rate_limit_bound,
    untested_lengths,
    why_sweep_unclear,
)
from kvfence.audit.latency import PrefillWork, work_done
from kvfence.audit.lengths import (
    TRIES,
    TRIES_TO_CLEAR,
    LengthResult,
    Outcome,
    longest_answered,
    sort_lengths,
)
from kvfence.audit.probes.probe import Phase, Probe, Sizes, Stages
from kvfence.audit.records import Step
from kvfence.audit.route_session import RouteSession
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Route

_FIT = "Make every node's pool larger than the context length, or lower the context length."
# Worst first: what happens, how bad it is, and what to do.
_FAULTS = {
    Outcome.NO_CONTENT: (
        "are answered without their own content",
        Severity.CRITICAL,
        f"Such replies come from other requests' pages. {_FIT} On SGLang, also upgrade to 0.5.23"
        " or later.",
    ),
    Outcome.TRUNCATED: (
        "are silently truncated",
        Severity.HIGH,
        "Refuse such prompts with HTTP 400. On SGLang, remove --allow-auto-truncate: with"
        f" disaggregation, decode then reads pages that prefill never wrote. {_FIT}",
    ),
    Outcome.HUNG: (
        "hang instead of being refused",
        Severity.MEDIUM,
        f"Each such request holds pages until it times out. {_FIT}",
    ),
}


class Row(TypedDict):
    tokens: int
    outcome: Outcome
    seconds: float
    tries: int
    why: str


class LengthEvidence(TypedDict):
    context_length: int | None
    lengths: list[Row]
    outcome: NotRequired[Outcome]
    last_good_tokens: NotRequired[int]
    first_bad_tokens: NotRequired[int]
    workers: NotRequired[int]


def plan(size: Sizes) -> Stages:
    yield "the start of the longest prompt", [size.longest]


async def send(session: RouteSession) -> None:
    if not (sweep := await session.sweep()):
        return
    if sweep.sender.runner.options.disruptive:
        await sweep.narrow()
    lengths = sweep.lengths
    longest = longest_answered(lengths)
    if not (longest.aim and all(n.outcome.sound for n in lengths)):
        return
    # The marker at the end cannot show a cut start. If the longest prompt keeps its start, all do.
    for _ in range(TRIES_TO_CLEAR):
        exchange = await sweep.sender.ask(Step.HEAD, longest.aim)
        if exchange.recalls("head") or not exchange.ok:
            return
    await sweep.repeat(_reference(lengths))


def _reference(lengths: Sequence[LengthResult]) -> LengthResult:
    """An answered length far enough below the longest to compare their latencies."""
    return longest_answered(lengths, 0.6 * longest_answered(lengths).aim)


def _start_read(
    history: History, route: Route, lengths: Sequence[LengthResult]
) -> PrefillWork | None:
    """How much work went into the longest prompt, if the model forgot its start; else None."""
    heads = [e for e in history.exchanges(route, Step.HEAD) if e.ok]
    if any(e.recalls("head") for e in heads):
        return None
    reference = [e for e in _reference(lengths).tries if e.ok]
    if len(heads) < TRIES or len(reference) < 2:
        return PrefillWork.UNKNOWN
    return work_done(heads, [e for e in history.exchanges(route, Step.CONTROL) if e.ok], reference)


def judge(history: History, route: Route) -> Finding:
    lengths = sort_lengths(history, route)
    untested = untested_lengths(history, route, lengths)
    start = _start_read(history, route, lengths) if lengths else PrefillWork.UNKNOWN
    if start in (PrefillWork.NONE, PrefillWork.PART):
        longest = longest_answered(lengths)
        how = (
            f"the marker at its start did not come back, and latency stops growing at or"
            f" before {_reference(lengths).tokens:,} tokens"
        )
        lengths[lengths.index(longest)] = replace(longest, outcome=Outcome.TRUNCATED, why=how)
    evidence: LengthEvidence = {
        "context_length": history.served[route].context_length,
        "lengths": [_row(length) for length in lengths],
    }
    if any(n.outcome.faulty for n in lengths):
        return _failure(route, lengths, evidence, untested)
    if stray := next((e for e in history.exchanges(route) if e.foreign), None):
        summary = f"A prompt of {stray.sent_tokens:,} tokens was answered with another's marker."
        remedy = _FAULTS[Outcome.NO_CONTENT][2]
        return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested, remedy)
    why = why_sweep_unclear(history, PROBE.id, route, lengths)
    if not why and start is not None:
        why = Inconclusive(
            f"At {longest_answered(lengths).tokens:,} tokens the model recalled the end of the"
            " prompt but not its start. A weak model does that too, and the latency does not"
            " show that the engine dropped it.",
            "Check that nothing drops the start of long prompts, or audit a stronger model.",
        )
    if why:
        return PROBE.inconclusive(route, why, evidence, untested)
    summary = f"Prompts of up to {longest_answered(lengths).tokens:,} tokens were read whole"
    if rate_limit_bound(lengths):
        summary += "; longer ones are over the account's limit a minute, and were not tested."
    else:
        summary += "; longer ones were refused." if lengths[-1].outcome is Outcome.REFUSED else "."
    evidence["workers"] = workers_reached(len(longest_answered(lengths).tries))
    summary += f" Sent one at a time, they cover {which_workers(evidence['workers'])}."
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested)


def _row(length: LengthResult) -> Row:
    return {
        "tokens": length.tokens,
        "outcome": length.outcome,
        "seconds": round(length.seconds, 4),
        "tries": len(length.tries),
        "why": length.why,
    }


def _failure(
    route: Route, lengths: list[LengthResult], evidence: LengthEvidence, untested: list[str]
) -> Finding:
    firsts = [n for fault in _FAULTS for n in [n for n in lengths if n.outcome is fault][:1]]
    worst, earliest = firsts[0], min(firsts, key=lambda n: n.aim)
    good = longest_answered(lengths, earliest.aim)
    evidence |= {
        "outcome": worst.outcome,
        "last_good_tokens": good.tokens,
        "first_bad_tokens": earliest.tokens,
    }
    sentences = [
        f"Prompts of {n.tokens:,} tokens {_FAULTS[n.outcome][0]}: {n.why}." for n in firsts
    ]
    sentences.append(f"The boundary lies between {good.tokens:,} and {earliest.tokens:,} tokens")
    context = evidence["context_length"]
    summary = " ".join(sentences) + (f", in a context of {context:,}." if context else ".")
    _, severity, remedy = _FAULTS[worst.outcome]
    return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested, remedy, severity)


PROBE = Probe[LengthEvidence](
    id="length-boundary",
    severity=Severity.CRITICAL,
    plan=plan,
    send=send,
    judge=judge,
    phase=Phase.SWEEP,
    accounts=1,
    explanation=Explanation(
        title="A long prompt is answered without its own content, is silently truncated, or hangs",
        text="""
        Each prompt of the sweep ends with a marker and a question about it, and must be answered
        with that marker or refused. The longest answered length is then sent with its marker at the
        start. Before that it is repeated until it has reached each of `--workers` (8). The evidence
        lists every length, with `last_good_tokens` and `first_bad_tokens` on a failure.

        **Costs** about 50 requests and 42 times the context length.

        **Cannot see** a worker that the balancer never chose, a fault between two answered lengths,
        or truncation in the context's last 20 tokens on a chat route. An endpoint that reports no
        token counts cannot pass.
        """,
        remedy=_FIT,
        controls=("AIS-05", "AIS-10", "CCC-02", "I&S-02"),
        threats=("lost-prompt",),
        questions=("long-prompts",),
        clauses=("integrity",),
        order=20,
    ),
)
