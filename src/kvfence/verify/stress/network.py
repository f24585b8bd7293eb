"""Carries messages as badly as the protocol allows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvfence.protocol.messages import Abort, Drained, Failed, Message, Party, Reserve, Ticket
from kvfence.verify.stress.world import LONG, World

_USUAL = 4  # ticks
_LOSSY = frozenset((Reserve, Abort, Failed, Drained))  # those between decode and a rank


@dataclass(slots=True)
class _Port:
    receive: Callable[[Any], None]
    newest: int = 0  # the highest serial number delivered


class Network:
    def __init__(self, world: World, on_loss: Callable[[Ticket], None]) -> None:
        self._world = world
        self._on_loss = on_loss
        self._ports: dict[Party, _Port] = {}
        self._serial = 0

    def attach(self, party: Party, receive: Callable[[Any], None]) -> None:
        self._ports[party] = _Port(receive)

    def detach(self, party: Party) -> None:
        del self._ports[party]

    def alive(self, party: Party) -> bool:
        return party in self._ports

    def send(self, message: Message) -> None:
        world = self._world
        if type(message) in _LOSSY and world.strikes("messages lost"):
            self._on_loss(message.ticket)
            return
        self._serial += 1
        delay = LONG if world.strikes("messages delayed") else _USUAL
        world.within(delay, self._deliver, message, self._serial)
        if world.strikes("messages repeated"):
            world.within(_USUAL + world.below(LONG - _USUAL), self._deliver, message, self._serial)

    def _deliver(self, message: Message, serial: int) -> None:
        if port := self._ports.get(message.to):
            if serial < port.newest:
                self._world.counts["messages reordered"] += 1
            else:
                port.newest = serial
            port.receive(message)
