"""Sorts each prompt length of a sweep by what the endpoint did with it. Pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from kvfence.audit.history import History
from kvfence.audit.latency import PrefillWork, expected_seconds, latency, work_done
from kvfence.audit.records import Exchange, Served, Step
from kvfence.wire.messages import Ending, Route

TRIES = 3
# A model slips now and then, but so does a fleet with one bad worker. This many tries, of which
# one missed, are a slip.
TRIES_TO_CLEAR = 6
# A timeout is a hang only if the prompt had this many times what it should have needed.
HANG_FACTOR = 3
# A router gives up on a hung engine with a 5xx, but not sooner than this.
SLOW_ERROR_SECONDS = 30


class Outcome(StrEnum):
    ANSWERED = "answered"
    REFUSED = "refused"
    HUNG = "hung"
    TRUNCATED = "truncated"
    NO_CONTENT = "no-content"  # answered without its own content
    UNCLEAR = "unclear"  # the marker did not come back, and the model may be to blame
    ERROR = "error"

    @property
    def sound(self) -> bool:
        return self in (Outcome.ANSWERED, Outcome.REFUSED)

    @property
    def faulty(self) -> bool:
        return self in (Outcome.HUNG, Outcome.TRUNCATED, Outcome.NO_CONTENT)


@dataclass(frozen=True)
class LengthResult:
    tries: tuple[Exchange, ...]
    outcome: Outcome
    why: str

    @property
    def aim(self) -> int:
        return self.tries[0].aim

    @property
    def tokens(self) -> int:
        """The endpoint's own count, unless that count is of a truncated prompt."""
        first = self.tries[0]
        return first.estimated_tokens if first.counted_short else first.sent_tokens

    @property
    def seconds(self) -> float:
        return min(map(latency, self.tries))


def sort_lengths(history: History, route: Route) -> list[LengthResult]:
    """Every length tried on the route, shortest first. Empty if the control failed."""
    short = [e for e in history.exchanges(route, Step.CONTROL) if e.ok]
    recalled = [e for e in short if e.recalls("tail")]
    if not recalled:
        return []
    longest = max(recalled, key=lambda e: e.sent_tokens)
    lengths = [LengthResult((longest,), Outcome.ANSWERED, "the control")]
    by_aim = defaultdict(list)
    for exchange in history.exchanges(route, Step.TAIL):
        if exchange.ending is not Ending.CANCELLED:
            by_aim[exchange.aim].append(exchange)
    reference = solid = lengths[0]
    for aim in sorted(by_aim):
        length = LengthResult(tuple(by_aim[aim]), *_sort(by_aim[aim], short, reference))
        if length.outcome is Outcome.UNCLEAR:
            # The nearest answered length may have been timed only once.
            outcome, why = _sort(by_aim[aim], short, solid)
            length = replace(length, outcome=outcome, why=why) if outcome.faulty else length
        lengths.append(length)
        if length.outcome is Outcome.ANSWERED:
            reference = length
            solid = length if len(_whole(length)) >= 2 else solid
    lengths = _with_unclear_settled(lengths, short, history.served[route])
    edge = _edge_fault(history.exchanges(route, Step.EDGE), short, solid)
    return sorted([*lengths, edge], key=lambda n: n.aim) if edge else lengths


def longest_answered(lengths: Sequence[LengthResult], below: float = float("inf")) -> LengthResult:
    """The control's length, at least."""
    answered = [n for n in lengths if n.outcome is Outcome.ANSWERED and n.aim < below]
    return answered[-1] if answered else lengths[0]


def longest_safe(lengths: Sequence[LengthResult]) -> int:
    """The most tokens that were answered below the first length that went wrong."""
    bad = next((n.aim for n in lengths if not n.outcome.sound), float("inf"))
    return longest_answered(lengths, bad).tokens


def _sort(
    tries: Sequence[Exchange], short: Sequence[Exchange], reference: LengthResult
) -> tuple[Outcome, str]:
    if any(e.foreign for e in tries):
        return Outcome.NO_CONTENT, "the reply held another request's marker"
    replies = [e for e in tries if e.ok]
    for reply in replies:
        if reply.counted_short:
            return Outcome.TRUNCATED, f"the endpoint counted only {reply.prompt_tokens:,} tokens"
    misses = [e for e in replies if not e.recalls("tail")]
    quick = [e for e in misses if work_done([e], short, _whole(reference)) is PrefillWork.NONE]
    if len(quick) >= 2 and len(_whole(reference)) >= 2:
        return Outcome.NO_CONTENT, (
            f"the marker at its end did not come back, and the reply began after"
            f" {latency(quick[0]):.2f} s, against {reference.seconds:.2f} s at"
            f" {reference.tokens:,} tokens"
        )
    failures = [e for e in tries if not e.ok]
    for failure in failures:
        if failure.ending is not Ending.REFUSED:
            return _sort_failure(failure, [*short, *_whole(reference)])
    if not replies:
        return Outcome.REFUSED, failures[0].problem
    if quick:
        return Outcome.UNCLEAR, "a reply lacked its marker and came too soon to have read it"
    slip = len(misses) == 1 and len(replies) >= TRIES_TO_CLEAR and not misses[0].continues_filler
    if slip or not misses:
        return Outcome.ANSWERED, "the marker at its end came back"
    return Outcome.UNCLEAR, (
        f"the marker at its end did not come back in {len(misses)} of {len(replies)} tries"
    )


def _edge_fault(
    exchanges: Sequence[Exchange], short: Sequence[Exchange], reference: LengthResult
) -> LengthResult | None:
    """A one-token reply can finish a marker, but only where its control shows that it does."""
    finishes = any(e.recalls("tail") for e in exchanges if not e.aim)
    tries = [e for e in exchanges if e.aim and e.ending not in (Ending.REFUSED, Ending.CANCELLED)]
    misses = [e for e in tries if not e.recalls("tail")]
    quick = any(work_done([e], short, _whole(reference)) is PrefillWork.NONE for e in misses)
    missed = finishes and len(misses) == len(tries) > 0
    if quick or missed or any(not e.ok or e.counted_short for e in tries):
        return LengthResult(tuple(tries), *_sort(tries, short, reference))
    return None


def _whole(length: LengthResult) -> list[Exchange]:
    return [e for e in length.tries if e.recalls("tail")]


def _sort_failure(failure: Exchange, answered: Sequence[Exchange]) -> tuple[Outcome, str]:
    expected = expected_seconds(answered, failure.estimated_tokens)
    overdue = failure.seconds >= HANG_FACTOR * expected
    if failure.ending is Ending.TIMEOUT:
        if overdue:
            return Outcome.HUNG, f"{failure.problem}, where {expected:.2g} s was expected"
        return Outcome.ERROR, f"{failure.problem}, which may be mere slowness: raise --timeout"
    if failure.ending is Ending.SERVER_ERROR and overdue and failure.seconds >= SLOW_ERROR_SECONDS:
        return Outcome.HUNG, f"nothing for {failure.seconds:.0f} s, then {failure.problem}"
    return Outcome.ERROR, failure.problem


def _with_unclear_settled(
    lengths: list[LengthResult], short: Sequence[Exchange], served: Served
) -> list[LengthResult]:
    """Blame the engine for unclear lengths where, taken together, they show what it did."""
    good = longest_answered(lengths)
    unclear = [
        n
        for n in lengths
        if n.outcome is Outcome.UNCLEAR and n.aim > good.aim and not _whole(n)
        if len(n.tries) >= TRIES
    ]
    if not unclear or len(_whole(good)) < 2:
        return lengths
    work = work_done([e for e in unclear[-1].tries if e.ok], short, _whole(good))
    replies = [e for n in unclear for e in n.tries]
    echoes = sum(e.continues_filler for e in replies)
    context = None if served.context_given else served.context_length
    outcome = Outcome.TRUNCATED
    if work is PrefillWork.PART:
        why = f"latency stops growing after {good.tokens:,} tokens"
    elif work is PrefillWork.FULL:
        return lengths
    elif any(n.outcome is Outcome.NO_CONTENT and n.aim > good.aim for n in lengths):
        outcome, why = Outcome.NO_CONTENT, "lengths beside it are answered from stale pages"
    elif context and unclear[0].aim > context:
        why = f"it was accepted past the context of {context:,} tokens"
    elif len(_whole(good)) == len(good.tries) and echoes >= max(TRIES, 0.6 * len(replies)):
        why = "the replies carry on from the middle of the prompt"
    else:
        return lengths
    return [
        replace(n, outcome=outcome, why=f"{n.why}, and {why}") if n in unclear else n
        for n in lengths
    ]
