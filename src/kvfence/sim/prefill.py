"""The prefill node: it computes a prompt's pages and writes them into decode's pool."""

import asyncio
from dataclasses import dataclass, field

from kvfence.protocol.messages import Ticket, Write
from kvfence.sim.config import SimConfig
from kvfence.sim.faults import Fault
from kvfence.sim.late_tier import LateTier
from kvfence.sim.mixups import Mixups
from kvfence.sim.pool import PagePool, Pages, to_runs
from kvfence.sim.prefix_cache import PrefixCache
from kvfence.sim.request import CacheScope, Sequence
from kvfence.sim.tokenizer import Tokenizer, count


@dataclass(slots=True)
class _Pinned:
    scope: CacheScope
    prompt: bytes = field(repr=False)
    pages: Pages
    seconds: float  # of compute
    sent: int = 0  # tokens


class SimPrefill:
    """The prefill node. Its first write is posted as compute starts, and lands when it ends.

    So a client that leaves during compute leaves a write under way, which nothing can cancel.
    """

    def __init__(self, config: SimConfig, tokenizer: Tokenizer) -> None:
        self._config = config
        self._pinned: dict[Ticket, _Pinned] = {}
        self.placeholder = tokenizer.add_control_token("placeholder")
        self.pool = PagePool(config.prefill_capacity, config.page_size)
        self.cache = PrefixCache(self.pool)
        self.mixups = Mixups(config)
        late = config.faults & {Fault.LATE_TIER, Fault.HIDDEN_LATE_TIER}
        self._tier = LateTier(config.tier_delay, config.page_size) if late else None

    async def start(self, sequence: Sequence, prompt: bytes) -> Pages:
        """Wait for source pages for `prompt`, which is what the rank took the request to be."""
        cached = self._match(sequence.scope, prompt)
        sequence.cached_tokens = count(cached)
        if Fault.HIDDEN_HITS in self._config.faults:
            hits = (self._match(scope, prompt) for scope in self.cache.scopes)
            cached = max(hits, key=len, default=b"")
        if self._tier:
            cached = max(cached, self._tier.match(prompt), key=len)
            if Fault.LATE_TIER in self._config.faults:
                sequence.cached_tokens = count(cached)
        cached = self.mixups.prefix(sequence.scope, prompt, cached)
        computed = prompt[len(cached) :]
        pages = await self.pool.allocate(count(prompt), self.cache.evict)
        self.pool.write(pages, cached + computed)
        seconds = count(computed) * self._config.prefill_seconds_per_token
        self._pinned[sequence.ticket] = _Pinned(sequence.scope, prompt, pages, seconds)
        return pages

    async def copy(self, write: Write, remote: PagePool) -> None:
        """Land the next batch in `remote`, whoever owns those pages by then."""
        pinned = self._pinned[write.ticket]
        if not pinned.sent:
            await asyncio.sleep(pinned.seconds)
        tokens = min(len(write.sources) * self.pool.page_size, count(pinned.prompt) - pinned.sent)
        remote.write(to_runs(write.pages), self.pool.read(to_runs(write.sources), tokens))
        pinned.sent += tokens

    def unpin(self, ticket: Ticket) -> None:
        """Cache the source pages, unless the request ended before its compute began."""
        pinned = self._pinned.pop(ticket)
        if pinned.sent:
            if self._tier:
                self._tier.insert(pinned.prompt)
            self.cache.insert(pinned.scope, pinned.prompt, pinned.pages)
        else:
            self.pool.free(pinned.pages)

    def _match(self, scope: CacheScope, prompt: bytes) -> bytes:
        if self._config.whole_prompt_only and not self.cache.holds(scope, prompt):
            return b""
        cached = self.cache.match(scope, prompt)
        return cached if count(cached) >= self._config.smallest_prefix else b""
