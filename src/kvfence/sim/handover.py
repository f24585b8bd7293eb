"""Drives the protocol's router, decode node and prefill rank, and does what they ask."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass, field

from kvfence.protocol import (
    DECODE,
    ROUTER,
    Abort,
    Cancel,
    Commit,
    Drained,
    Effect,
    Failed,
    Finished,
    Free,
    Open,
    Refused,
    Reply,
    Reserve,
    State,
    Write,
)
from kvfence.protocol.faulty import SendsPlaceholder
from kvfence.protocol.messages import Party, Ticket
from kvfence.sim.config import SimConfig
from kvfence.sim.designs import design_for
from kvfence.sim.pool import PagePool, Pages, to_numbers
from kvfence.sim.prefill import SimPrefill
from kvfence.sim.request import Sequence, too_long
from kvfence.sim.tokenizer import WIDTH

_RANK: Party = "prefill"


@dataclass(slots=True)
class _Call:
    """A request whose client is still there."""

    committed: asyncio.Event = field(default_factory=asyncio.Event)
    over: bool = False  # for the router


class Handover:
    """The KV transfer. Messages arrive at once and in order; a write takes time, but lands."""

    def __init__(self, config: SimConfig, prefill: SimPrefill, pool: PagePool) -> None:
        design = design_for(config)
        self.router = design.router()
        self.node = design.decode(config.admission_limit, budget=pool.total_pages)
        self.rank = design.rank(_RANK, config.prefill_capacity)
        self._capacity = config.decode_capacity
        self._prefill = prefill
        self._pool = pool
        self._calls: dict[Ticket, _Call] = {}
        self._allocated: dict[Ticket, Pages] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def open(self, sequence: Sequence) -> None:
        """Offer the request to both halves, or raise RequestError. `leave` must follow."""
        ticket = sequence.ticket = self.router.next_ticket
        length, total = sequence.prompt_tokens, sequence.prompt_tokens + sequence.max_tokens
        self._calls[ticket] = _Call()
        self._apply(ROUTER, self.router.open(str(sequence.serial), length, [_RANK]))
        # The client's answer comes from decode, so a refusal that decode never hears is a hang.
        if self.node.state_of(ticket) is State.ENDED:
            problem = (
                f"Input length ({length} tokens) exceeds the maximum allowed length "
                f"({self.node.limit} tokens)."
            )
        elif total > self._capacity:
            problem = (
                f"Input and output ({total} tokens) exceed the maximum allowed "
                f"length ({self._capacity} tokens)."
            )
        else:
            return
        self.leave(sequence)
        raise too_long(problem)

    async def reserve(self, sequence: Sequence) -> None:
        """Wait for decode pages for the prompt and the reply, and start prefill."""
        ticket = sequence.ticket
        pages = await self._pool.allocate(sequence.prompt_tokens + sequence.max_tokens)
        self._allocated[ticket] = pages
        prompt = to_numbers(pages)[: self._pool.pages_for(sequence.prompt_tokens)]
        self._apply(DECODE, self.node.reserve(ticket, prompt, [_RANK], repr(sequence.scope)))
        self._spawn(self._compute(sequence))

    def orphaned(self, sequence: Sequence) -> bool:
        """Whether decode is waiting for a pair that the router has ended."""
        return self._calls[sequence.ticket].over

    async def committed(self, sequence: Sequence) -> Pages:
        """Wait until decode may read, and return all of the request's pages."""
        await self._calls[sequence.ticket].committed.wait()
        pages = self._allocated[sequence.ticket]
        reply = to_numbers(pages)[self._pool.pages_for(sequence.prompt_tokens) :]
        self.node.grow(sequence.ticket, reply)
        return pages

    def finish(self, sequence: Sequence) -> None:
        self._apply(DECODE, self.node.finish(sequence.ticket))

    def leave(self, sequence: Sequence) -> None:
        """The connection has closed, which aborts whatever has not finished. Safe to repeat."""
        if self._calls.pop(sequence.ticket, None):
            self._apply(ROUTER, self.router.cancel(sequence.ticket))
            # Decode sees it too, even if the router has forgotten the pair.
            self._apply(DECODE, self.node.abort(sequence.ticket))

    async def drain(self) -> None:
        """Wait until every transfer under way has landed, those of aborted requests too."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.drain()

    def _apply(self, sender: Party, effects: list[Effect]) -> None:
        queue = deque([(sender, effects)])
        while queue:
            sender, effects = queue.popleft()
            for effect in effects:
                match effect:
                    case Refused() | Finished():
                        queue.append((ROUTER, self.router.receive(effect)))
                    case Open(to=to) | Cancel(to=to) if to == DECODE:
                        queue.append((DECODE, self.node.receive(effect)))
                    case Failed() | Drained():
                        queue.append((DECODE, self.node.receive(effect)))
                    case Open() | Cancel() | Reserve() | Abort():
                        queue.append((_RANK, self.rank.receive(effect)))
                    case Write():
                        self._spawn(self._land(effect))
                    case Free() if sender == DECODE:
                        self._pool.free(self._allocated.pop(effect.ticket))
                    case Free():
                        self._prefill.unpin(effect.ticket)
                    case Commit():
                        self._calls[effect.ticket].committed.set()
                    case Reply() if call := self._calls.get(effect.ticket):
                        call.over = True

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        # Prefill is another machine, so its work outlives the task of a client that leaves.
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _compute(self, sequence: Sequence) -> None:
        if (size := self.rank.to_compute(sequence.ticket)) is None:
            return
        # The rank says only how many tokens it took; a placeholder is not one of the prompt's.
        swapped = size < sequence.prompt_tokens and isinstance(self.rank, SendsPlaceholder)
        prompt = self._prefill.placeholder if swapped else sequence.prompt[: size * WIDTH]
        sources = await self._prefill.start(sequence, prompt)
        self._apply(_RANK, self.rank.computed(sequence.ticket, to_numbers(sources)))

    async def _land(self, write: Write) -> None:
        await self._prefill.copy(write, self._pool)
        self._apply(_RANK, self.rank.settled(write, landed=True))
