"""The guard's KV hand-over: the protocol's classes, keyed by an engine's rooms.

It has no engine, thread, socket or clock. Each method returns what its caller must now do, in
order, and the state is plain data, so `kvfence verify` runs the very code that an engine does.
"""

from kvfence.guard.handover.decode import DecodeSide
from kvfence.guard.handover.effects import Action, Forget, Quiet, Read, Release, Stop
from kvfence.guard.handover.envelope import Envelope, Room
from kvfence.guard.handover.prefill import PrefillSide

__all__ = [
    "Action",
    "DecodeSide",
    "Envelope",
    "Forget",
    "PrefillSide",
    "Quiet",
    "Read",
    "Release",
    "Room",
    "Stop",
]
