"""Which lengths a sweep tries, and how much the other account writes before each. Pure."""

from math import ceil

CONTROL_TOKENS = 100
MIN_CONTEXT = 128
MAX_CONTEXT = 2**24
# With no context known, the sweep doubles until it is refused, or up to here.
UNKNOWN_CEILING = 2**21
MAX_FILL_REQUESTS = 10
# Tokens left free by the prompts that test the very end of the context, with a one-token reply.
EDGE_ROOM = (1, 3, 7, 11, 15)


def top(context: int, reply_tokens: int) -> int:
    """The longest prompt that leaves room for the reply, less a little for our own error."""
    return context - reply_tokens - 4


def past(context: int) -> int:
    """Far enough past the context that a truncated count stands out from our own error."""
    return round(context * 1.1) + 64


def schedule(context: int | None, reply_tokens: int) -> list[int]:
    if context is None:
        return [2**power for power in range(8, UNKNOWN_CEILING.bit_length())]
    shares = [4**-n / 8 for n in range(8, -1, -1)] + [1 / 4, 1 / 2, 3 / 4]
    longest = top(context, reply_tokens)
    inner = [
        n for share in shares if 1.5 * CONTROL_TOKENS < (n := round(context * share)) < longest
    ]
    return [*inner, *([longest] if longest > CONTROL_TOKENS else []), past(context)]


def planting(longest: int) -> int:
    """The size of the fills that go to every worker: short, so that a faulty one stores them."""
    return min(longest, max(CONTROL_TOKENS, longest // 32))


def resolution(tokens: int) -> int:
    """Narrowing ends when a change is known to within this many tokens."""
    return max(4, tokens // 100)


def fill_requests(aim: int, proven: int, context: int | None, pool_tokens: int | None) -> int:
    """How many prompts of a proven length go before a try at `aim`.

    A pool is seldom much above the context, so little more than that is written, unless the user
    knows the pool's size. Short prompts cannot fill a large pool in few requests, and need not.
    """
    if pool_tokens and pool_tokens <= 256 * proven:
        return ceil(1.1 * pool_tokens / proven)
    return min(MAX_FILL_REQUESTS, ceil(1.25 * min(context or 4 * aim, 4 * aim) / proven))
