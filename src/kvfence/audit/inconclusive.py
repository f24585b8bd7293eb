"""Why a probe that found no fault cannot pass, and what it left untested. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvfence.audit.history import History
from kvfence.audit.length_schedule import resolution, top
from kvfence.audit.lengths import LengthResult, Outcome, longest_answered
from kvfence.audit.passing_errors import errors_follow_length
from kvfence.audit.records import Exchange, Step
from kvfence.wire.messages import Ending, Route

SEE_LOGS = "Look at the endpoint's logs, and run the audit again."
USE_COPYING_MODEL = "Audit the endpoint with a model that can copy five words."


@dataclass(frozen=True)
class Inconclusive:
    summary: str
    remedy: str


def stopped_early(history: History, probe: str, route: Route) -> Inconclusive | None:
    if unfinished := history.unfinished(probe, route):
        return Inconclusive(f"The audit stopped early: {unfinished}.", "Run the audit to its end.")
    return None


def unanswered(exchanges: Iterable[Exchange]) -> Inconclusive | None:
    """The first request that should have been answered and was not."""
    for e in exchanges:
        if not e.ok and e.ending is not Ending.CANCELLED:
            return Inconclusive(
                f"A prompt of about {e.estimated_tokens:,} tokens got no answer ({e.problem}).",
                SEE_LOGS,
            )
    return None


def why_sweep_unclear(
    history: History, probe: str, route: Route, lengths: Sequence[LengthResult]
) -> Inconclusive | None:
    """The first reason why this sweep, though it found no fault, does not clear the route."""
    for length in lengths:
        if not length.outcome.sound:
            return _why_length_unclear(length)
    if tokens := errors_follow_length(history, route):
        return Inconclusive(
            f"Prompts of about {tokens:,} tokens or more met errors far more often than shorter"
            " ones, though retries were answered.",
            "Look in the endpoint's logs for a worker that long prompts bring down.",
        )
    others = history.exchanges(route, Step.CONTROL, Step.FILL, Step.HEAD, Step.BLIND)
    if why := unanswered(others) or stopped_early(history, probe, route):
        return why
    if not lengths:
        return Inconclusive(
            "The control failed: the model did not repeat a marker that it had just been given,"
            " so its silence about others shows nothing.",
            USE_COPYING_MODEL,
        )
    counts = {e.prompt_tokens for e in history.exchanges(route, Step.CONTROL, Step.TAIL) if e.ok}
    if None in counts or len(counts) == 1:
        return Inconclusive(
            "The endpoint reports no true token counts, so the prompts' lengths are only guesses.",
            "Have it return `usage.prompt_tokens`.",
        )
    last, served = lengths[-1], history.served[route]
    if served.context_length and 2 * served.reply_tokens > served.context_length:
        return Inconclusive(
            f"The model needs {served.reply_tokens:,} tokens to answer, over half of the context,"
            " so long prompts could not be tested.",
            "Lower its reasoning effort with a `body` field in --config.",
        )
    if last.outcome is Outcome.ANSWERED and not served.context_given:
        return Inconclusive(
            f"No limit was found: a prompt of {last.tokens:,} tokens was still answered.",
            "Give the true limit with --context-length.",
        )
    if longest_answered(lengths) is lengths[0]:
        return Inconclusive(
            f"Every prompt longer than the control was refused ({last.why}).",
            "Audit with an account that may send long prompts.",
        )
    return None


def _why_length_unclear(length: LengthResult) -> Inconclusive:
    at = f"At {length.tokens:,} tokens"
    match length.outcome:
        case Outcome.UNCLEAR:
            return Inconclusive(
                f"{at} {length.why}. A weak model does that too, and the latency does not show"
                " that the engine dropped the prompt.",
                "Compare the prefill pool with the context length, or audit a stronger model.",
            )
        case Outcome.ERROR:
            return Inconclusive(
                f"{at} the prompt was neither answered nor refused ({length.why}).",
                "Look at the endpoint's logs: a prompt that is too long should get HTTP 400.",
            )
        case Outcome.HUNG:
            what = "the endpoint hangs, so there was no reply to search"
        case _:
            what = "the prompt is not read whole, so stale pages may be read in its place"
    return Inconclusive(
        f"{at} {what}.", "Fix what `length-boundary` finds, and run the audit again."
    )


def rate_limit_bound(lengths: Sequence[LengthResult]) -> int | None:
    """The longest length answered, if the account's limit a minute is what refused the next."""
    longest = longest_answered(lengths)
    above = next((n for n in lengths if n.aim > longest.aim), None)
    return longest.tokens if above and above.tries[-1].over_rate_limit else None


def untested_lengths(history: History, route: Route, lengths: Sequence[LengthResult]) -> list[str]:
    if not lengths:
        return ["every length past the control"]
    served = history.served[route]
    context, last = served.context_length, lengths[-1]
    gaps = []
    for below, above in pairwise(lengths):
        wide = above.tokens - below.tokens > 2 * resolution(below.tokens)
        if wide and below.outcome.sound != above.outcome.sound:
            how = "" if history.header.disruptive else " (narrowing down needs --disruptive)"
            gaps.append(f"lengths between {below.tokens:,} and {above.tokens:,} tokens{how}")
    if bound := rate_limit_bound(lengths):
        gaps.append(f"lengths above {bound:,} tokens: they are over the account's limit a minute")
    elif last.outcome is not Outcome.REFUSED:
        gaps.append(f"lengths above {last.tokens:,} tokens")
    elif context and all(n.outcome.sound for n in lengths):
        good = longest_answered(lengths).tokens
        if good >= top(context, served.reply_tokens) - 2 * resolution(context):
            gaps.append(f"replies to prompts over {good:,} tokens, in full")
        else:
            gaps.append(f"lengths from {good:,} up to the context of {context:,}: they are refused")
    if all(n.outcome.sound for n in lengths):
        gaps.append("any worker that a balancer did not choose")
    return gaps
