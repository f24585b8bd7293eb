"""Which failures are worth another attempt, and how long to wait before it."""

from collections.abc import Callable

from kvfence.wire.messages import Reply

FEW_ATTEMPTS = 3  # as in OpenAI's and Anthropic's SDKs
MAX_ATTEMPTS = 8  # their waits outlast a limit that counts by the minute
MAX_WAIT_SECONDS = 120.0
FIRST_BACKOFF_SECONDS = 0.5

# Given an attempt that failed in a way that may pass, whether to make another.
RetryPolicy = Callable[[Reply], bool]


def may_pass(status: int) -> bool:
    """Whether the same request may succeed later. A 501 says that the route does not exist."""
    return status in (408, 409, 429) or (status >= 500 and status != 501)


def backoff(attempts: int) -> float:
    return FIRST_BACKOFF_SECONDS * 2.0 ** (attempts - 1)


def few_attempts(reply: Reply) -> bool:
    return reply.status == 429 or reply.lost_attempts + 1 < FEW_ATTEMPTS
