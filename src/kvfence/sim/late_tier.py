"""A second prefix cache that all accounts share: `late-tier` and `hidden-late-tier`."""

import asyncio
from collections import deque

from kvfence.sim.tokenizer import WIDTH, count

_CAPACITY = 4096  # prompts


class LateTier:
    """Holds computed prompts, each of which can be hit from `delay` seconds after its request."""

    def __init__(self, delay: float, page_size: int) -> None:
        self._delay = delay
        self._page_size = page_size
        self._prompts: deque[tuple[float, bytes]] = deque(maxlen=_CAPACITY)

    def insert(self, prompt: bytes) -> None:
        self._prompts.append((asyncio.get_running_loop().time() + self._delay, prompt))

    def match(self, prompt: bytes) -> bytes:
        """The longest written prefix: whole pages, and never the prompt's last token."""
        now, page = asyncio.get_running_loop().time(), self._page_size * WIDTH
        most, length = (count(prompt) - 1) * WIDTH, 0
        for written, other in self._prompts:
            while written <= now and length + page <= most:
                if not other.startswith(memoryview(prompt)[: length + page]):
                    break
                length += page
        return prompt[:length]
