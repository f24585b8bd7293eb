"""The engine around the decode node: its allocator, its reads, its timers and its supervisor.

Recovery could hide a leak, so it is rationed. A deadline rescues only a request that lost a message
and whose pair is still open. A restart takes back only pages that a crashed rank pins.
"""

from dataclasses import dataclass

from kvfence.protocol import DECODE, Abort, Cancel, Commit, Drained, Effect, Failed, Finished, Free
from kvfence.protocol.designs import Design
from kvfence.protocol.messages import Open, Pages, Party, Refused, Reserve, Restart, Ticket
from kvfence.protocol.transitions import State
from kvfence.verify.stress.cache import FakeCache
from kvfence.verify.stress.clients import DECODE_LIMIT, Clients, FakeRequest
from kvfence.verify.stress.loop import SeededLoop, Violation
from kvfence.verify.stress.network import Network
from kvfence.verify.stress.pool import FakePool, Stamp

_PAGES = 512
_BUDGET = 128  # pages in quarantine
_TIMEOUT = 40  # ticks, for a transfer and for a hold
_STEP = 10  # ticks for the slowest decoding step


@dataclass(slots=True)
class _Lease:
    """The engine's own record of a reservation, kept apart from the ledger that it checks."""

    request: FakeRequest
    owned: set[int]
    pages: Pages  # all that the request reads, prefix first
    expected: list[Stamp]
    silent: set[Party]  # the ranks whose Drained has not arrived
    committed: bool = False
    held: bool = False


class DecodeEngine:
    def __init__(
        self, loop: SeededLoop, network: Network, clients: Clients, design: Design, shards: int
    ) -> None:
        self.pool = FakePool(DECODE, _PAGES, shards)
        self._loop = loop
        self._network = network
        self._clients = clients
        self._design = design
        self._leases: dict[Ticket, _Lease] = {}
        self._boot()
        network.attach(DECODE, self._receive)

    def rescue(self, ticket: Ticket) -> None:
        self._loop.after(_TIMEOUT, self._expire, ticket)

    def require_ended(self, before: Ticket) -> None:
        for ticket in (*self._leases, *self.node.transfers):
            if ticket < before and not self._pinned(ticket):
                raise Violation(
                    f"Decode never released request {ticket}, although no crashed rank pins it."
                )

    def restart_if_pinned(self) -> None:
        if self._leases:
            self._carry_out(self.node.drain())

    def require_empty(self) -> None:
        if self.node.transfers:
            raise Violation(f"Decode still has the transfer of request {min(self.node.transfers)}.")
        self._cache.clear()
        self.pool.require_full()
        ledger = self.node.ledger
        if ledger.owners or ledger.cached or ledger.copying or ledger.saved:
            raise Violation("The ledger still lists pages, although all have come back.")
        if self.node.quarantined:
            raise Violation("Decode still counts pages in quarantine, although all have come back.")

    def _boot(self) -> None:
        self.floor = self._clients.router.next_ticket
        self.node = self._design.decode(DECODE_LIMIT, _BUDGET, self.floor, self._design.ledger())
        self._cache = FakeCache(self._loop, self.pool, self.node.ledger)

    def _receive(self, message: Open | Cancel | Failed | Drained) -> None:
        if type(message) is Drained and (lease := self._leases.get(message.ticket)):
            lease.silent.discard(message.sender)
        self._carry_out(self.node.receive(message))
        if type(message) is Open:
            self._loop.within(2, self._reserve, message.ticket)

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, (Reserve, Finished, Refused)):
                self._network.send(effect)
            elif isinstance(effect, Commit):
                self._commit(effect.ticket)
            elif isinstance(effect, Free):
                self._free(effect.ticket, effect.pages)
            elif isinstance(effect, Abort):
                self._network.send(effect)
                self._hold(effect.ticket)
            elif isinstance(effect, Restart):
                self._loop.after(1, self._restart)
            else:
                raise Violation(f"Decode asked for {effect}, which is not its to ask.")

    def _reserve(self, ticket: Ticket) -> None:
        if self.node.state_of(ticket) is not State.ADMITTED:
            return
        loop, request = self._loop, self._clients.recent[ticket]
        if not loop.below(3):
            self._cache.churn()
        if not (pages := self.pool.take(len(request.prompt))):
            self._out_of_pages(ticket)
            return
        prefix, stamps = self._cache.match(request)
        loop.counts["prefix pages borrowed"] += len(prefix)
        self._leases[ticket] = _Lease(
            request, set(pages), prefix + pages, stamps + request.prompt, set(request.ranks)
        )
        self._carry_out(self.node.reserve(ticket, pages, request.ranks, request.scope, prefix))
        if loop.injects("early deadlines"):
            loop.within(_TIMEOUT // 2, self._expire, ticket)

    def _out_of_pages(self, ticket: Ticket) -> None:
        self._loop.counts["decode pool full"] += 1
        self._carry_out(self.node.abort(ticket))

    def _commit(self, ticket: Ticket) -> None:
        lease = self._leases.get(ticket)
        if lease is None or lease.committed or not self.node.may_read(ticket):
            raise Violation(f"Request {ticket} was committed twice, or without its pages.")
        lease.committed = True
        self._read(lease)
        self._loop.within(_STEP, self._generate, ticket)

    def _read(self, lease: _Lease) -> None:
        self.pool.read(lease.request.ticket, lease.request.scope, lease.pages, lease.expected)
        self._loop.counts["pages read"] += len(lease.pages)

    def _generate(self, ticket: Ticket) -> None:
        if (lease := self._leases.get(ticket)) is None:
            return
        if not (grown := self.pool.take(1)):
            self._out_of_pages(ticket)
            return
        request, counts = lease.request, self._loop.counts
        borrowed = len(lease.pages) > len(request.prompt)
        if not borrowed and (published := self._cache.adopt(request, lease.pages)):
            self.node.publish(ticket, published)
            lease.owned.difference_update(published)
            counts["prefix pages published"] += len(published)
        self.node.grow(ticket, grown)
        stamp = ticket, len(request.prompt), request.scope
        for shard in self.pool.shards:
            shard[grown[0]] = stamp
        lease.owned.update(grown)
        lease.pages += grown
        lease.expected.append(stamp)
        counts["pages generated"] += 1
        self._loop.within(_STEP, self._finish, ticket)

    def _finish(self, ticket: Ticket) -> None:
        if lease := self._leases.get(ticket):
            self._read(lease)
            lease.request.decoded = True
            self._carry_out(self.node.finish(ticket))

    def _free(self, ticket: Ticket, pages: Pages) -> None:
        lease = self._leases.pop(ticket, None)
        if lease is None or lease.owned != set(pages):
            raise Violation(f"Decode freed other pages than those that request {ticket} owned.")
        self.pool.give(pages)

    def _expire(self, ticket: Ticket) -> None:
        if ticket in self._clients.waiting and (effects := self.node.abort(ticket)):
            self._loop.counts["deadlines passed"] += 1
            self._carry_out(effects)

    def _hold(self, ticket: Ticket) -> None:
        if (lease := self._leases.get(ticket)) and not lease.held:
            lease.held = True
            self._loop.counts["holds"] += 1
            self._loop.after(_TIMEOUT, self._time_out, ticket)

    def _time_out(self, ticket: Ticket) -> None:
        if ticket in self._leases:
            self._loop.counts["hold timeouts"] += 1
            healthy = self.node.healthy
            self._carry_out(self.node.time_out(ticket))
            if healthy and not self.node.healthy:
                self._loop.counts["quarantines past the budget"] += 1
            self._loop.after(_TIMEOUT, self._time_out, ticket)

    def _pinned(self, ticket: Ticket) -> bool:
        lease = self._leases.get(ticket)
        return lease is not None and not all(map(self._network.alive, lease.silent))

    def _restart(self) -> None:
        """Wait for every hold that can end by itself, fence the rest, and count the pool."""
        if self._cache.copying or not all(map(self._pinned, self._leases)):
            self._loop.after(_STEP, self._restart)
            return
        self.node.fenced()
        for lease in self._leases.values():
            self.pool.give(tuple(sorted(lease.owned)))
            self._loop.counts["pages back by a restart"] += len(lease.owned)
        self._leases.clear()
        self.require_empty()
        self._loop.counts["decode restarts"] += 1
        self._boot()
        self._clients.disconnect(DECODE)
