"""Clients and the router: makes up requests, and requires one reply to each."""

from collections.abc import Callable
from dataclasses import dataclass

from kvfence.protocol import PUBLIC, ROUTER, Cancel, Effect, Finished, Open, Refused, Reply, Router
from kvfence.protocol.messages import Party, Scope, Ticket
from kvfence.verify.stress.loop import LONG, PATIENCE, SeededLoop, Violation
from kvfence.verify.stress.network import Network
from kvfence.verify.stress.pool import Stamp

# A token fills a page. Decode takes longer prompts than prefill, so that only one half refuses.
PREFILL_LIMIT = 5
DECODE_LIMIT = 7
TOPICS = 12

_SCOPES = ("tenant a", "tenant b", "tenant c", PUBLIC)


@dataclass(slots=True)
class FakeRequest:
    ticket: Ticket
    request_id: str
    scope: Scope
    topic: int  # requests on one topic start alike, so they can share a prefix
    ranks: tuple[Party, ...]
    prompt: list[Stamp]  # what prefill computes, which follows any borrowed prefix
    decoded: bool = False


class Clients:
    def __init__(
        self,
        loop: SeededLoop,
        network: Network,
        router: Router,
        audit: Callable[[FakeRequest], None],
    ) -> None:
        self.router = router
        self.recent: dict[Ticket, FakeRequest] = {}
        self.waiting: dict[Ticket, FakeRequest] = {}
        self._loop = loop
        self._network = network
        self._audit = audit
        network.attach(ROUTER, self._receive)

    def open(self, ranks: tuple[Party, ...]) -> None:
        loop, ticket = self._loop, self.router.next_ticket
        size = 1 + loop.below(PREFILL_LIMIT)
        if loop.injects("prompts over prefill's limit"):
            size = DECODE_LIMIT - loop.below(DECODE_LIMIT - PREFILL_LIMIT)
        elif loop.injects("prompts over decode's limit"):
            size = DECODE_LIMIT + 1
        request_id = f"r{ticket}"
        if ticket and loop.injects("request ids reused"):
            request_id = self.recent[ticket - 1 - loop.below(min(ticket, 20))].request_id
        scope = _SCOPES[loop.below(len(_SCOPES))]
        prompt = [(ticket, position, scope) for position in range(size)]
        request = FakeRequest(ticket, request_id, scope, loop.below(TOPICS), ranks, prompt)
        self.recent[ticket] = self.waiting[ticket] = request
        self.recent.pop(ticket - 2 * PATIENCE, None)
        self._carry_out(self.router.open(request_id, size, ranks), "refused")
        if loop.injects("clients leaving"):
            loop.within(30, self._cancel, ticket)

    def disconnect(self, party: Party) -> None:
        """The party's process has ended, which the router sees on each connection to it."""
        for pair in list(self.router.pairs.values()):
            if party in pair.halves:
                self._cancel(pair.ticket)

    def require_ended(self, before: Ticket) -> None:
        if (oldest := min(self.waiting, default=before)) < before:
            raise Violation(f"The client of request {oldest} never had a reply.")
        if (oldest := min(self.router.pairs, default=before)) < before:
            raise Violation(f"The router still has the pair of request {oldest}.")

    def _cancel(self, ticket: Ticket) -> None:
        self._carry_out(self.router.cancel(ticket), "aborted")

    def _receive(self, message: Refused | Finished) -> None:
        self._carry_out(self.router.receive(message), "refused")

    def _carry_out(self, effects: list[Effect], unserved: str) -> None:
        for effect in effects:
            if isinstance(effect, (Open, Cancel)):
                self._network.send(effect)
            elif isinstance(effect, Reply):
                self._answer(effect)
                self._loop.counts["served" if effect.served else unserved] += 1
            else:
                raise Violation(f"The router asked for {effect}, which is not its to ask.")

    def _answer(self, reply: Reply) -> None:
        request = self.waiting.pop(reply.ticket, None)
        if request is None:
            raise Violation(f"The client of request {reply.ticket} had a second reply.")
        if reply.request_id != request.request_id:
            raise Violation(f"The reply to request {reply.ticket} went to another client.")
        if reply.served and not request.decoded:
            raise Violation(f"Request {reply.ticket} was served before decode had finished it.")
        # Time for the slowest Cancel to arrive, and then to wait out the longest stall.
        self._loop.after(2 * LONG + 1, self._audit, request)
