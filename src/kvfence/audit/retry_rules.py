"""When the audit tries a failed request again, given what the endpoint has answered so far."""

from collections import defaultdict

from kvfence.audit.lengths import SLOW_ERROR_SECONDS
from kvfence.audit.records import Exchange, Step
from kvfence.wire.messages import Ending, Reply
from kvfence.wire.refusals import over_whole_limit
from kvfence.wire.retries import FEW_ATTEMPTS

_ATTEMPTS = 6  # at a size that has been answered, where an error is very likely chance
_SWEEP = (Step.TAIL, Step.HEAD, Step.EDGE)
_MINUTE = 60.0
_SAME_SIZE = 1.04  # repeats of one length differ by less


class RetryRules:
    """A request's size is its prompt and its longest reply, as limits a minute count it."""

    def __init__(self) -> None:
        self._largest: defaultdict[str, int] = defaultdict(int)  # by account
        self._slowest = 0.0

    def learn(self, exchange: Exchange, size: int) -> None:
        if exchange.ok and exchange.step is not Step.DISCOVER:
            self._largest[exchange.account] = max(self._largest[exchange.account], size)
            self._slowest = max(self._slowest, exchange.seconds)

    def allow(self, reply: Reply, account: str, step: Step, size: int, waited: float) -> bool:
        """Whether to make another attempt, `waited` seconds after the first."""
        unproven = size > self._largest[account]
        if reply.status == 429:
            # Nothing else is sent meanwhile, so after a minute the whole limit is free.
            return not (unproven and waited > _MINUTE)
        if not (unproven or step in _SWEEP):
            return reply.lost_attempts + 1 < _ATTEMPTS
        # A router gives up on a hung engine with a 5xx. Another attempt would hide the hang.
        hung = not reply.text and reply.seconds >= max(SLOW_ERROR_SECONDS, 2 * self._slowest)
        return not hung and reply.lost_attempts + 1 < FEW_ATTEMPTS

    def over_limit(self, reply: Reply, account: str, size: int) -> bool:
        """Whether a lasting 429 is down to the request's size.

        If the account has in fact run out, its next request of a proven size stops the audit.
        """
        if reply.ending is not Ending.THROTTLED or reply.status != 429:
            return False
        largest = self._largest[account]
        return over_whole_limit(reply.error) or (largest > 0 and size > _SAME_SIZE * largest)
