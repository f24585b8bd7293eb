"""Orders a batch's reads so that every worker behind a round-robin balancer gets a whole pair."""

from kvfence.audit.late_reads import Read


class ReadRows:
    """Sends the first request of as many pairs as there are workers, and then the second of each.

    Pair by pair, a worker could be sent only fresh prompts. Each pair's order stays random.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._unread = 0
        self._seconds: list[Read] = []

    def add(self, first: Read, second: Read) -> Read:
        """One trial's read. The last of a row, or of the batch, also sends the second requests."""
        self._unread += 1

        async def read() -> bool:
            self._unread -= 1
            answered = await first()
            self._seconds.append(second)
            if len(self._seconds) == self.workers or not self._unread:
                seconds, self._seconds = self._seconds, []
                for send in seconds:
                    answered &= await send()
            return answered

        return read
