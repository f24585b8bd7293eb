"""Each state machine as a table. An event with no row for the present state is ignored."""

from collections.abc import Mapping
from enum import StrEnum
from typing import TypeAlias


class State(StrEnum):
    NEW = "new"
    ADMITTED = "admitted"
    WAITING = "waiting"
    READING = "reading"
    HELD = "held"
    QUARANTINED = "quarantined"
    PREPARING = "preparing"
    SENDING = "sending"
    DRAINING = "draining"
    RUNNING = "running"
    SERVING = "serving"
    RESTARTING = "restarting"
    ENDED = "ended"


class Event(StrEnum):
    ADMIT = "admit"
    REFUSE = "refuse"
    RESERVE = "reserve"
    COVER = "every rank drained and covered"
    ABORT = "abort"
    TIME_OUT = "time out"
    ACKNOWLEDGE = "every rank drained"
    FINISH = "finish"
    FENCE = "fence"
    START = "computed and reserved"
    SENT = "every batch landed"
    SETTLE = "no write under way"
    OPEN = "open"
    OVERFLOW = "quarantine past its budget"
    IDLE = "no request left"


Table: TypeAlias = Mapping[tuple[State, Event], State]

TRANSFER: Table = {
    (State.NEW, Event.ADMIT): State.ADMITTED,
    (State.NEW, Event.REFUSE): State.ENDED,
    (State.NEW, Event.ABORT): State.ENDED,
    (State.ADMITTED, Event.RESERVE): State.WAITING,
    (State.ADMITTED, Event.ABORT): State.ENDED,
    (State.WAITING, Event.COVER): State.READING,
    (State.WAITING, Event.ABORT): State.HELD,
    (State.READING, Event.FINISH): State.ENDED,
    (State.READING, Event.ABORT): State.ENDED,
    (State.HELD, Event.ACKNOWLEDGE): State.ENDED,
    (State.HELD, Event.TIME_OUT): State.QUARANTINED,
    (State.QUARANTINED, Event.ACKNOWLEDGE): State.ENDED,
    (State.HELD, Event.FENCE): State.ENDED,
    (State.QUARANTINED, Event.FENCE): State.ENDED,
}

WORKER: Table = {
    (State.SERVING, Event.OVERFLOW): State.DRAINING,
    (State.DRAINING, Event.IDLE): State.RESTARTING,
    (State.RESTARTING, Event.FENCE): State.ENDED,
}

RANK: Table = {
    (State.NEW, Event.ADMIT): State.PREPARING,
    (State.NEW, Event.RESERVE): State.PREPARING,
    (State.PREPARING, Event.ADMIT): State.PREPARING,
    (State.PREPARING, Event.RESERVE): State.PREPARING,
    (State.PREPARING, Event.START): State.SENDING,
    (State.PREPARING, Event.REFUSE): State.ENDED,
    (State.PREPARING, Event.ABORT): State.DRAINING,
    (State.SENDING, Event.SENT): State.DRAINING,
    (State.SENDING, Event.ABORT): State.DRAINING,
    (State.DRAINING, Event.SETTLE): State.ENDED,
    (State.NEW, Event.ABORT): State.DRAINING,  # last, or its arrow crosses others in the docs
}

PAIR: Table = {
    (State.NEW, Event.OPEN): State.RUNNING,
    (State.RUNNING, Event.FINISH): State.ENDED,
    (State.RUNNING, Event.REFUSE): State.ENDED,
    (State.RUNNING, Event.ABORT): State.ENDED,
}


class Machine:
    """A state that changes only as its table says."""

    table: Table

    def __init__(self, state: State = State.NEW) -> None:
        self.state = state

    def move(self, event: Event) -> bool:
        """Take the event's row, or return False and stay."""
        after = self.table.get((self.state, event))
        if after is not None:
            self.state = after
        return after is not None
