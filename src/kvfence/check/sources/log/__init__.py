"""Logs of SGLang, vLLM and their routers.

`scan` picks the few lines worth reading, `wrappers` undoes what a log collector did to them,
`messages` says what each means, and `history` keeps the outcome for each node.
"""

from collections import Counter
from pathlib import PurePath
from typing import BinaryIO

from kvfence.check.facts import Position, Reading, UnreadInput
from kvfence.check.sources.log.history import History
from kvfence.check.sources.log.messages import read_line
from kvfence.check.sources.log.scan import Scanner
from kvfence.check.sources.log.wrappers import Source, Unwrapper
from kvfence.errors import InputError

MAX_SOURCES = 20_000


def read_log(name: str, stream: BinaryIO) -> Reading:
    """Read a UTF-8 log of any size in one pass."""
    reading = Reading()
    histories: dict[Source, History] = {}
    unwrapper = Unwrapper()

    def has_role(source: Source) -> bool:
        return source in histories and histories[source].has_role

    for line in Scanner(unwrapper, has_role).lines(stream):
        if line.source not in histories:
            if len(histories) == MAX_SOURCES:
                raise InputError(f"{name}:{line.number}: over {MAX_SOURCES:,} pods in one log")
            histories[line.source] = History(name, reading)
        read_line(histories[line.source], line)

    found = {source: node for source, history in histories.items() if (node := history.finish())}
    stem = PurePath(name.removesuffix(".gz")).stem
    uses = Counter(source.pod for source in found)
    for source, node in found.items():
        label = source.pod or stem
        if uses[source.pod] > 1 and source.part:
            label += f"/{source.part}"
        for run in node.runs:
            run.name = label
        reading.nodes.append(node)
    if found and unwrapper.withheld:
        reading.unread.append(
            UnreadInput(
                Position(name, unwrapper.withheld),
                "journalctl left out a message, which may be a start-up line",
                "Save the log again with `journalctl --all`.",
            )
        )
    return reading
