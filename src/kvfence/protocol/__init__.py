"""The KV hand-over between prefill and decode, as state machines with no I/O and no clock."""

from kvfence.protocol.decode import DecodeNode
from kvfence.protocol.ledger import OwnershipError, PageLedger, Prefix
from kvfence.protocol.messages import (
    DECODE,
    PUBLIC,
    ROUTER,
    Abort,
    Cancel,
    Commit,
    Drained,
    Effect,
    Failed,
    Finished,
    Free,
    Message,
    Open,
    Refused,
    Reply,
    Reserve,
    Restart,
    Write,
)
from kvfence.protocol.prefill import PrefillRank
from kvfence.protocol.router import Router
from kvfence.protocol.transitions import State

__all__ = [
    "DECODE",
    "PUBLIC",
    "ROUTER",
    "Abort",
    "Cancel",
    "Commit",
    "DecodeNode",
    "Drained",
    "Effect",
    "Failed",
    "Finished",
    "Free",
    "Message",
    "Open",
    "OwnershipError",
    "PageLedger",
    "PrefillRank",
    "Prefix",
    "Refused",
    "Reply",
    "Reserve",
    "Restart",
    "Router",
    "State",
    "Write",
]
