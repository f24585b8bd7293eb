"""A request's life: admit, reserve decode pages, prefill and transfer, decode, free."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from kvfence.sim.config import SimConfig
from kvfence.sim.decode import SimDecode
from kvfence.sim.faults import Fault
from kvfence.sim.frontend import Frontend
from kvfence.sim.handover import Handover
from kvfence.sim.model import embed
from kvfence.sim.pool import Pages
from kvfence.sim.prefill import SimPrefill
from kvfence.sim.request import RequestError, Sequence, SimRequest
from kvfence.sim.response_cache import ResponseCache
from kvfence.sim.tokenizer import Tokenizer


@dataclass(slots=True)
class Stats:
    """Counts of requests. Each is active, or was served, refused or aborted."""

    requests: int = 0
    active: int = 0
    served: int = 0
    refused: int = 0
    aborted: int = 0
    hung: int = 0
    peak_active: int = 0
    prompt_tokens: int = 0  # of the requests that were served


class Engine:
    def __init__(self, config: SimConfig) -> None:
        self.config = config
        self.stats = Stats()
        self.tokenizer = Tokenizer()
        self.prefill = SimPrefill(config, self.tokenizer)
        self.decode = SimDecode(config, self.tokenizer)
        self.handover = Handover(config, self.prefill, self.decode.pool)
        self.frontend = Frontend(config, self.tokenizer)
        replays = config.faults & {Fault.STORED_REPLIES, Fault.SEMANTIC_REPLIES, Fault.LATE_REPLIES}
        self._replies = ResponseCache(config) if replays else None

    def admit(self, request: SimRequest, account: str = "") -> Sequence:
        """Return a sequence for `generate` or `handover.leave`, or raise RequestError."""
        self.stats.requests += 1
        try:
            sequence = self.frontend.admit(request, account, self.stats.requests - 1)
            self.handover.open(sequence)
        except RequestError:
            self.stats.refused += 1
            raise
        return sequence

    async def generate(self, sequence: Sequence) -> AsyncGenerator[list[str], None]:
        """Yield the reply's text, a step at a time. To cancel or close it is to abort."""
        stats = self.stats
        stats.active += 1
        stats.peak_active = max(stats.peak_active, stats.active)
        self.prefill.mixups.begin(sequence)
        try:
            if not sequence.max_tokens:  # an embedding
                async with self._prefilled(sequence) as pages:
                    sequence.embedding = embed(self.decode.pool.read(pages, sequence.prompt_tokens))
            elif self._replies and (stored := self._replies.replay(sequence)):
                yield stored
                self.frontend.remember(sequence, stored)
            else:
                reply: list[str] = []
                async with self._prefilled(sequence) as pages:
                    async for pieces in self.decode.run(sequence, pages):
                        reply += pieces
                        yield pieces
                if self._replies:
                    self._replies.store(sequence, reply)
                self.frontend.remember(sequence, reply)
        except (asyncio.CancelledError, GeneratorExit):
            stats.aborted += 1
            self.prefill.mixups.abort(sequence)
            raise
        else:
            stats.served += 1
            stats.prompt_tokens += sequence.prompt_tokens
        finally:
            stats.active -= 1
            self.prefill.mixups.end(sequence)
            self.handover.leave(sequence)

    @asynccontextmanager
    async def _prefilled(self, sequence: Sequence) -> AsyncIterator[Pages]:
        """Reserve decode pages, and lend them once the hand-over commits."""
        await self.handover.reserve(sequence)
        if self.handover.orphaned(sequence):
            self.stats.hung += 1
        yield await self.handover.committed(sequence)
        self.handover.finish(sequence)
