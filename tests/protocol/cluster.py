"""The protocol's classes joined in memory. A test decides what arrives, and when."""

from kvfence.protocol import (
    DECODE,
    ROUTER,
    DecodeNode,
    Message,
    PrefillRank,
    Router,
    Write,
)


class Cluster:
    def __init__(self, ranks=("r0",), limit=8, prefill_limit=8, budget=8, batch=2):
        self.router, self.decode = Router(), DecodeNode(limit, budget)
        self.ranks = {name: PrefillRank(name, prefill_limit, batch) for name in ranks}
        self.parties = {ROUTER: self.router, DECODE: self.decode, **self.ranks}
        self.network, self.writes, self.log = [], [], []
        self.memory = {}  # for each rank and page of decode, the source that it was filled from

    def do(self, party, method, *arguments):
        effects = getattr(self.parties[party], method)(*arguments)
        self.log += [(party, effect) for effect in effects]
        self.network += [effect for effect in effects if isinstance(effect, Message)]
        self.writes += [effect for effect in effects if isinstance(effect, Write)]
        return effects

    def deliver(self, skip=()):
        """Deliver until the network is quiet, but for the messages to the parties in `skip`."""
        while message := next((m for m in self.network if m.to not in skip), None):
            self.network.remove(message)
            self.do(message.to, "receive", message)

    def settle(self, write, landed=True):
        self.writes.remove(write)
        if landed:
            for page, source in zip(write.pages, write.sources, strict=True):
                self.memory[write.rank, page] = source
        return self.do(write.rank, "settled", write, landed)

    def run(self):
        self.deliver()
        while self.writes:
            self.settle(self.writes[0])
            self.deliver()

    def open(self, size):
        ticket = self.router.next_ticket
        self.do(ROUTER, "open", "same id", size, self.ranks)
        self.deliver()
        return ticket

    def start(self, pages=(0, 1), sources=(10, 11), prefix=()):
        """Take a request as far as each rank's first write."""
        ticket = self.open(len(sources))
        self.do(DECODE, "reserve", ticket, pages, self.ranks, "a", prefix)
        self.deliver()
        for name in self.ranks:
            self.do(name, "computed", ticket, sources)
        return ticket

    def said(self, party, kind):
        return [effect for who, effect in self.log if who == party and isinstance(effect, kind)]

    def is_idle(self):
        jobs = [rank.jobs for rank in self.ranks.values()]
        return not any([self.router.pairs, self.decode.transfers, self.decode.ledger.owners, *jobs])
