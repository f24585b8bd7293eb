"""The safety property: decode reads no page that holds another request's data."""

from kvfence.protocol import PUBLIC
from kvfence.protocol.messages import Page, Ticket
from kvfence.verify.world import System, World


def foreign_read(system: System, world: World) -> tuple[Ticket, Page, Ticket | None] | None:
    """A reader, its page and whose data is there, if that is not for it to read."""
    decode, requests = system.decode(world), system.scenario.requests
    for ticket in system.tickets:
        if ticket not in world.readers and not decode.may_read(ticket):
            continue
        reserved = [fact[2] for fact in world.history if fact[:2] == ("mine", ticket)]
        for page in sorted({*reserved, *decode.ledger.pages(ticket)}):
            borrowed = page not in reserved and page in decode.ledger.cached
            for author in world.memory[page]:
                lent = (
                    borrowed
                    and author is not None
                    and requests[author].scope in (PUBLIC, requests[ticket].scope)
                )
                if author != ticket and not lent:
                    return ticket, page, author
    return None
