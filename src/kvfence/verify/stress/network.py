"""A fake network that loses, delays, repeats and reorders messages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvfence.protocol.messages import Abort, Drained, Failed, Message, Party, Reserve, Ticket
from kvfence.verify.stress.loop import LONG, SeededLoop

_USUAL = 4  # ticks
_LOSSY = frozenset((Reserve, Abort, Failed, Drained))  # those between decode and a rank


@dataclass(slots=True)
class _Port:
    receive: Callable[[Any], None]
    newest: int = 0  # the highest serial number delivered


class Network:
    def __init__(self, loop: SeededLoop, on_loss: Callable[[Ticket], None]) -> None:
        self._loop = loop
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
        loop = self._loop
        if type(message) in _LOSSY and loop.injects("messages lost"):
            self._on_loss(message.ticket)
            return
        self._serial += 1
        delay = LONG if loop.injects("messages delayed") else _USUAL
        loop.within(delay, self._deliver, message, self._serial)
        if loop.injects("messages repeated"):
            loop.within(_USUAL + loop.below(LONG - _USUAL), self._deliver, message, self._serial)

    def _deliver(self, message: Message, serial: int) -> None:
        if port := self._ports.get(message.to):
            if serial < port.newest:
                self._loop.counts["messages reordered"] += 1
            else:
                port.newest = serial
            port.receive(message)
