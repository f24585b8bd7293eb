"""Put the lines of an export that is newest first, or in no order, into the order of writing."""

from collections.abc import Iterator

from kvfence.check.sources.log.emitters import Emitter
from kvfence.check.sources.log.header import LogMessage
from kvfence.errors import InputError

SAMPLE = 2 << 20  # how much of a log's chosen lines shows its order
MAX_HELD = 100 << 20
_OVERHEAD = 700  # of a held line, in bytes


def oldest_first(messages: Iterator[LogMessage]) -> Iterator[LogMessage]:
    held: list[LogMessage] = []
    last: dict[tuple[Emitter, bool], str] = {}
    size = forward = backward = 0
    for message in messages:
        held.append(message)
        size += 2 * len(message.text) + _OVERHEAD
        if time := message.time or message.line.time:
            clock = message.line.emitter, bool(message.time)  # the engine's, or a collector's
            before, last[clock] = last.get(clock, time), time
            forward, backward = forward + (time > before), backward + (time < before)
        if size > SAMPLE and not _is_disordered(forward, backward):
            break
        if size > MAX_HELD:
            raise InputError(f"{message.file} is too large to sort: export it oldest first")
    if backward > forward:
        held.reverse()
    if _is_disordered(forward, backward) and min(forward, backward) > 2:
        held.sort(key=lambda message: message.time or message.line.time or "")
    yield from held
    held.clear()
    yield from messages


def _is_disordered(forward: int, backward: int) -> bool:
    """Ranks that write out of turn, and files joined in the wrong order, step back far less."""
    return 2 * backward > forward
