"""Tells errors that strike by chance from errors that follow a prompt's length. Pure."""

from math import comb

from kvfence.audit.history import History
from kvfence.audit.records import Exchange
from kvfence.wire.messages import Route

CHANCE = 1e-4  # of errors that ignore length being taken for ones that follow it


def errors_follow_length(history: History, route: Route) -> int | None:
    """The length from which requests needed a retry too often for chance, if there is one.

    A retry can hide a worker that long prompts bring down, as a balancer picks another. This is
    Fisher's exact test, at the length of each request that was retried.
    """
    sent = [e for e in history.records if isinstance(e, Exchange) and e.route is route]
    retried = sorted(e.estimated_tokens for e in sent if e.lost_attempts)
    total, errors = len(sent), len(retried)
    least, found = CHANCE / max(1, errors), None
    for tokens in set(retried):
        long = sum(e.estimated_tokens >= tokens for e in sent)
        among_long = errors - retried.index(tokens)
        ways = sum(
            comb(long, n) * comb(total - long, errors - n) for n in range(among_long, errors + 1)
        )
        if (chance := ways / comb(total, errors)) < least:
            least, found = chance, tokens
    return found
