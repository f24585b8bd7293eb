"""What the hand-over asks of the engine, beside sending envelopes."""

from dataclasses import dataclass
from typing import TypeAlias

from kvfence.guard.errors import Reason
from kvfence.guard.handover.envelope import Envelope, Room
from kvfence.protocol import Restart
from kvfence.protocol.messages import Pages


@dataclass(frozen=True, slots=True)
class Stop:
    """To either half: end the room's request, since the other half has ended its own."""

    room: Room
    reason: Reason | None


@dataclass(frozen=True, slots=True)
class Forget:
    """To prefill: drop the room's destinations, so that a later request cannot write to them."""

    room: Room


@dataclass(frozen=True, slots=True)
class Read:
    """To decode: the room's request may read its pages."""

    room: Room


@dataclass(frozen=True, slots=True)
class Quiet:
    """To decode: nothing can land on this rank for the aborted room. Tell each of its group."""

    room: Room


@dataclass(frozen=True, slots=True)
class Release:
    """To decode: the transfer is over, and its pages need be held no longer."""

    room: Room
    pages: Pages


Action: TypeAlias = Envelope | Stop | Forget | Read | Quiet | Release | Restart
