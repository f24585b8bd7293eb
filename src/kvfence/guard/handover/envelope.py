"""A message of the protocol as it travels between two ranks."""

import hmac
import json
from dataclasses import dataclass, fields
from typing import TypeAlias, get_args

from kvfence.guard.errors import Reason
from kvfence.protocol import Abort, Drained, Failed, Open, Refused, Reserve
from kvfence.protocol.messages import Party

Room: TypeAlias = int | str  # the engine's name for a transfer, which a caller may use again
Content: TypeAlias = Open | Reserve | Abort | Failed | Refused | Drained

_KINDS = {kind.__name__: kind for kind in get_args(Content)}
_VERSION = b"kvfence channel 2"
_SIGNATURE_BYTES = 32


@dataclass(frozen=True, slots=True)
class Envelope:
    """There is no router between the halves, so decode sends the Open and gets the Refused."""

    message: Content  # with decode's ticket
    room: Room
    attempt: str  # drawn by decode, so that an old answer says nothing of a room used again
    to: Party
    sender: Party
    reason: Reason | None = None
    note: str = ""  # decode's layout with a Reserve, and the seal with a Drained

    def answer(self, message: Content, reason: Reason | None, note: str = "") -> "Envelope":
        return Envelope(message, self.room, self.attempt, self.sender, self.to, reason, note)

    def sign(self, key: bytes) -> bytes:
        values = [getattr(self.message, field.name) for field in fields(self.message)]
        header = self.room, self.attempt, self.to, self.sender, self.reason, self.note
        body = json.dumps([type(self.message).__name__, values, *header]).encode()
        return _signature(key, body) + body

    @classmethod
    def verify(cls, key: bytes, signed: bytes) -> "Envelope | None":
        """The envelope, if a holder of the key signed it. A caller chooses whom decode contacts."""
        signature, body = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, _signature(key, body)):
            return None
        kind, values, room, attempt, to, sender, reason, note = json.loads(body)
        message = _KINDS[kind](*(tuple(v) if isinstance(v, list) else v for v in values))
        return cls(message, room, attempt, to, sender, Reason(reason) if reason else None, note)


def _signature(key: bytes, body: bytes) -> bytes:
    return hmac.digest(key, _VERSION + body, "sha256")
