"""Names the mistake in a faulty step of a trace. A sound step has none."""

from collections.abc import Iterator

from kvfence.protocol import DECODE, Abort, Cancel, Commit, Drained, Free, Open, Refused, State
from kvfence.protocol.ledger import may_read
from kvfence.protocol.messages import Party
from kvfence.verify.world import Move, System, World


def of_move(system: System, before: World, after: World, move: Move) -> Iterator[str]:
    ledger = system.decode(before).ledger
    match move:
        case ("deliver", Refused(ticket=ticket), _) if ticket in system.router(before).pairs:
            if Cancel(ticket, DECODE) not in after.network:
                yield "it leaves the other half running"
        case ("deliver", Open(ticket, party, size), _) if party != DECODE:
            if (system.rank(after, party).to_compute(ticket) or size) < size:
                yield "the prompt is over its limit, but it goes on with a shorter one"
        case ("deliver", Abort(ticket, party), _):
            if system.rank(after, party).state_of(ticket) is State.NEW:
                yield "it then forgets the request"
        case ("reserve", ticket, _, prefix):
            scope = system.scenario.requests[ticket].scope
            if not all(may_read(scope, ledger.cached[page].scope) for page in prefix):
                yield "that prefix belongs to another scope"
        case ("evict", page) if page in ledger.copying and (DECODE, page) in after.free:
            yield "the copy to host memory is still reading it"


def of_effect(after: World, party: Party, effect: object) -> Iterator[str]:
    match effect:
        case Free(ticket, pages):
            for write in sorted((write for write, _ in after.writes), key=repr):
                if write.ticket == ticket and party == DECODE:
                    yield f"{write.rank}'s write to it can still land"
                elif write.rank == party and set(write.sources) & set(pages):
                    yield "the write has yet to read it"
        case Drained(written=written) if len(set(written)) < len(written):
            yield "it counts the same page twice, and takes the prompt for sent"
        case Commit(ticket):
            reserved = {fact[2] for fact in after.history if fact[:2] == ("mine", ticket)}
            landed = {fact[3] for fact in after.history if fact[:2] == ("landed", ticket)}
            yield from (f"page {page} was never written" for page in sorted(reserved - landed))
