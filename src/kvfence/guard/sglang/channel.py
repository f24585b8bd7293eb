"""Carries the hand-over's envelopes on the control sockets that SGLang's ranks already have."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zmq
from sglang.srt.disaggregation.common.conn import CommonKVManager, CommonKVReceiver

from kvfence.guard.handover import Envelope
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.protocol.messages import Party

_HEAD = [b"ABORT", b"-1"]
_FRAMES = 6


def party(host: str, port: int) -> Party:
    return f"{host}:{port}"


def party_of(info: dict[str, Any]) -> Party:
    """From a bootstrap server's description of a rank. A caller may have chosen the server."""
    host, port = info["rank_ip"], int(str(info["rank_port"]))
    if not (isinstance(host, str) and host and host.isascii() and 0 < port < 1 << 16):
        raise ValueError("not the address of a rank")
    return party(host, port)


class Channel:
    """To a node with no guard, each envelope looks like the abort of a room that does not exist."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.name: Party = ""
        self.receive: Callable[[Envelope], None] | None = None  # called on the engine's thread
        self._connect = require(CommonKVReceiver, "_connect_to_bootstrap_server", "bootstrap_info")
        around(CommonKVManager, "__init__", self._listen)

    def send(self, envelope: Envelope) -> None:
        """It never waits, and may be lost: decode repeats an abort until it is answered."""
        own_host, _, own_port = self.name.encode().rpartition(b":")
        frames = [*_HEAD, own_host, own_port, b"0", envelope.sign(self._monitor.settings.key)]
        host, _, port = envelope.to.rpartition(":")
        with suppress(zmq.ZMQError):
            socket, lock = self._connect({"rank_ip": host, "rank_port": int(port)})
            with lock:
                socket.send_multipart(frames, zmq.NOBLOCK)

    def takes(self, frames: list[bytes]) -> bool:
        """Whether the message is the guard's, and so not for the engine to see."""
        if len(frames) != _FRAMES or frames[:2] != _HEAD:
            return False
        try:
            envelope = Envelope.verify(self._monitor.settings.key, frames[-1])
            if self.receive and envelope and envelope.to == self.name:
                self.receive(envelope)
        except Exception as error:
            self._monitor.fail(error)
        return True

    def _listen(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> None:
        """Every transport starts its listener after this."""
        original(manager, *args, **kwargs)
        self.name = party(manager.local_ip, manager.rank_port)
        manager.server_socket = _Tap(manager.server_socket, self)


class _Tap:
    def __init__(self, socket: Any, channel: Channel) -> None:
        self._socket, self._channel = socket, channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def recv_multipart(self) -> list[bytes]:
        while True:
            frames: list[bytes] = self._socket.recv_multipart()
            if not self._channel.takes(frames):
                return frames
