"""The guard's messages between the halves, on the control sockets that SGLang already has."""

import hmac
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from enum import StrEnum
from typing import Any, TypeAlias

import zmq
from sglang.srt.disaggregation.common.conn import CommonKVReceiver
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require

Address: TypeAlias = tuple[str, int]

_VERSION = b"kvfence channel 1"
_NO_ROOM = b"-1"


class Kind(StrEnum):
    OPEN = "open"  # from decode: I have this room, with a prompt of so many tokens
    ABORT = "abort"  # from decode: never write for this room, and say when nothing can land
    REFUSED = "refused"  # from prefill: I will not complete this room
    DRAINED = "drained"  # from prefill: no write of mine for this room can land any more


@dataclass(frozen=True)
class Message:
    kind: Kind
    room: int
    attempt: str  # drawn by decode, so that an old answer says nothing of a room used again
    to: Address
    sender: Address
    tokens: int = 0
    reason: Reason | None = None

    def answer(self, kind: Kind, reason: Reason | None = None) -> "Message":
        return Message(kind, self.room, self.attempt, self.sender, self.to, reason=reason)


def address_of(info: dict[str, Any]) -> Address:
    """From a bootstrap server's description of a rank. A caller may have chosen the server."""
    host, port = info["rank_ip"], int(str(info["rank_port"]))
    if not (isinstance(host, str) and host and host.isascii() and 0 < port < 1 << 16):
        raise ValueError("not the address of a rank")
    return host, port


class Channel:
    """A caller chooses the bootstrap host, so every message is signed with the nodes' key.

    To a node with no guard, each looks like the abort of a room that does not exist.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.address: Address = "", 0
        self.receive: Callable[[Message], None] | None = None  # called on the engine's thread
        self._connect = require(CommonKVReceiver, "_connect_to_bootstrap_server", "bootstrap_info")
        around(MooncakeKVManager, "start_prefill_thread", self._listen)
        around(MooncakeKVManager, "start_decode_thread", self._listen)

    def send(self, message: Message) -> None:
        """It never waits, and may be lost: decode repeats an abort until it is answered."""
        body = json.dumps(astuple(message)).encode()
        host, port = self.address
        frames = [b"ABORT", _NO_ROOM, host.encode(), b"%d" % port, b"0", body, self._sign(body)]
        with suppress(zmq.ZMQError):
            socket, lock = self._connect({"rank_ip": message.to[0], "rank_port": message.to[1]})
            with lock:
                socket.send_multipart(frames, zmq.NOBLOCK)

    def takes(self, frames: list[bytes]) -> bool:
        """Whether the message is the guard's, and so not for the engine to see."""
        if len(frames) != 7 or frames[:2] != [b"ABORT", _NO_ROOM]:
            return False
        if self.receive and hmac.compare_digest(self._sign(frames[5]), frames[6]):
            try:
                kind, room, attempt, to, sender, tokens, reason = json.loads(frames[5])
                if tuple(to) == self.address:
                    why = Reason(reason) if reason else None
                    self.receive(
                        Message(Kind(kind), room, attempt, self.address, tuple(sender), tokens, why)
                    )
            except Exception as error:
                self._monitor.fail(error)
        return True

    def _sign(self, body: bytes) -> bytes:
        return hmac.digest(self._monitor.settings.key, _VERSION + body, "sha256")

    def _listen(self, original: Original, manager: Any) -> Any:
        self.address = manager.local_ip, manager.rank_port
        manager.server_socket = _Tap(manager.server_socket, self)
        return original(manager)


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
