"""What latency says about how much of a prompt the engine read.

Prefill takes time in proportion to the tokens it computes, whatever the model makes of them.
So a weak model is slow on a long prompt, and an engine that dropped the prompt is not.
"""

from collections.abc import Sequence
from enum import StrEnum
from statistics import median

from kvfence.audit.records import Exchange

# Less growth than this between a short prompt and a long one is noise.
MIN_GROWTH_SECONDS = 0.02
MIN_GROWTH_SHARE = 0.3
# A plateau can be told from growth only over this much more length.
MIN_STRETCH = 1.4


class PrefillWork(StrEnum):
    NONE = "none"  # the cliff: as quick as a short prompt
    PART = "part"  # the plateau: no slower than a much shorter prompt
    FULL = "full"
    UNKNOWN = "unknown"


def latency(exchange: Exchange) -> float:
    """Time to the first token, where a stream shows it."""
    first = exchange.first_token_seconds
    return exchange.seconds if first is None else first


def expected_seconds(answered: Sequence[Exchange], tokens: int) -> float:
    """How long a prompt of `tokens` should take, from the longest one that was answered."""
    if not answered:
        return 0.0
    shortest = min(answered, key=lambda e: e.sent_tokens)
    longest = max(answered, key=lambda e: e.sent_tokens)
    prefill = max(0.0, latency(longest) - latency(shortest))
    # Attention makes prefill grow faster than the length.
    stretch = max(1.0, tokens / max(1, longest.sent_tokens)) ** 1.5
    return float(longest.seconds + prefill * (stretch - 1))


def work_done(
    tries: Sequence[Exchange], short: Sequence[Exchange], reference: Sequence[Exchange]
) -> PrefillWork:
    """Compare tries at one length with short prompts and with a length that was answered."""
    # A retry may be quick because its lost attempt was cached.
    tries, short, reference = (
        [e for e in each if not e.lost_attempts] for each in (tries, short, reference)
    )
    if not (tries and short and reference):
        return PrefillWork.UNKNOWN
    # Unstreamed, a reply that stopped early is quick for a reason of its own.
    fewest = min(e.completion_tokens or 0 for e in reference)
    if any(
        e.first_token_seconds is None and 0 < (e.completion_tokens or 0) < fewest for e in tries
    ):
        return PrefillWork.UNKNOWN
    # Noise only ever adds time, so the quickest of each is the truest.
    floor = min(map(latency, short))
    growth = min(map(latency, reference)) - floor
    if growth < max(MIN_GROWTH_SECONDS, MIN_GROWTH_SHARE * floor):
        return PrefillWork.UNKNOWN
    share = (median(map(latency, tries)) - floor) / growth
    if share < 0.35:
        return PrefillWork.NONE
    base = min(e.sent_tokens for e in short)
    stretch = (tries[0].estimated_tokens - base) / max(1, reference[0].sent_tokens - base)
    if stretch < MIN_STRETCH:
        return PrefillWork.UNKNOWN
    progress = (share - 1) / (stretch - 1)
    if progress < 0.3:
        return PrefillWork.PART
    return PrefillWork.FULL if progress > 0.6 else PrefillWork.UNKNOWN
