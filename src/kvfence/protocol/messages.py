"""What the parties send each other, and what they ask of the engine that drives them.

A message has a `to`. Between decode and a rank it may be lost, repeated or reordered. To and from
the router it may be late or repeated, but arrives: a closed connection is seen at both ends.
"""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, TypeAlias


class Public(Enum):
    """Neither a string nor None, so that no tenant's salt, and no missing one, can equal it."""

    SCOPE = "public"


Ticket: TypeAlias = int  # one attempt at one request; the router counts them up
Party: TypeAlias = str  # a restarted rank has a new name
Page: TypeAlias = int
Pages: TypeAlias = tuple[Page, ...]
Scope: TypeAlias = str | Public

DECODE: Party = "decode"
ROUTER: Party = "router"
PUBLIC = Public.SCOPE


@dataclass(frozen=True, slots=True)
class Open:
    """Router to each half: here is a prompt of `size` tokens."""

    ticket: Ticket
    to: Party
    size: int


@dataclass(frozen=True, slots=True)
class Cancel:
    """Router to each half: the pair is over."""

    ticket: Ticket
    to: Party


@dataclass(frozen=True, slots=True)
class Refused:
    """Either half to the router: this half will not serve the request."""

    ticket: Ticket
    sender: Party
    to: ClassVar[Party] = ROUTER


@dataclass(frozen=True, slots=True)
class Finished:
    """Decode to the router: the reply is complete."""

    ticket: Ticket
    to: ClassVar[Party] = ROUTER


@dataclass(frozen=True, slots=True)
class Reserve:
    """Decode to a rank: write your share of the prompt into these pages.

    If they are fewer than the prompt's, they are its last ones: decode has the rest as a prefix.
    """

    ticket: Ticket
    to: Party
    pages: Pages


@dataclass(frozen=True, slots=True)
class Abort:
    """Decode to a rank: stop, and answer with Drained. Sent again until that answer comes."""

    ticket: Ticket
    to: Party


@dataclass(frozen=True, slots=True)
class Failed:
    """A rank to decode: the transfer will not complete. Its writes may still be under way."""

    ticket: Ticket
    sender: Party
    to: ClassVar[Party] = DECODE


@dataclass(frozen=True, slots=True)
class Drained:
    """A rank to decode, as both "done" and "acknowledged": no write of mine can land any more."""

    ticket: Ticket
    sender: Party
    written: Pages = ()
    to: ClassVar[Party] = DECODE


@dataclass(frozen=True, slots=True)
class Write:
    """To a rank's transport: copy `sources` into decode's `pages`. It cannot be cancelled."""

    ticket: Ticket
    rank: Party
    sources: Pages
    pages: Pages
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class Commit:
    """To the decode engine: the request may read its pages."""

    ticket: Ticket


@dataclass(frozen=True, slots=True)
class Free:
    """To the sender's own allocator: take these pages back."""

    ticket: Ticket
    pages: Pages


@dataclass(frozen=True, slots=True)
class Restart:
    """To decode's supervisor: end this process. It is the only fence that the transports give."""


@dataclass(frozen=True, slots=True)
class Reply:
    """To the router's front: answer the client."""

    ticket: Ticket
    request_id: str
    served: bool


Message: TypeAlias = Open | Cancel | Refused | Finished | Reserve | Abort | Failed | Drained
Effect: TypeAlias = Message | Write | Commit | Free | Restart | Reply
