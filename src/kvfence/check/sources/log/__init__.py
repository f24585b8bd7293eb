"""Logs of SGLang, vLLM and their routers.

`scan` picks the few lines worth reading, `wrappers` undoes what a log collector did to them,
`messages` says what each means, and `node_log` keeps the outcome for each node.
"""

from collections import Counter
from pathlib import PurePath
from typing import BinaryIO

from kvfence.check.facts import Position, Reading
from kvfence.check.sources.log.messages import read_line
from kvfence.check.sources.log.node_log import NodeLog
from kvfence.check.sources.log.scan import Scanner
from kvfence.check.sources.log.wrappers import Emitter, Unwrapper
from kvfence.errors import InputError

MAX_EMITTERS = 20_000


def read_log(name: str, stream: BinaryIO) -> Reading:
    """Read a UTF-8 log of any size in one pass."""
    reading = Reading()
    logs: dict[Emitter, NodeLog] = {}
    unwrapper = Unwrapper()

    def has_role(emitter: Emitter) -> bool:
        return emitter in logs and logs[emitter].has_role

    for line in Scanner(unwrapper, has_role).lines(stream):
        if line.emitter not in logs:
            if len(logs) == MAX_EMITTERS:
                raise InputError(f"{name}:{line.number}: over {MAX_EMITTERS:,} pods in one log")
            logs[line.emitter] = NodeLog(name, reading)
        read_line(logs[line.emitter], line)

    found = {emitter: node for emitter, log in logs.items() if (node := log.finish())}
    stem = PurePath(name.removesuffix(".gz")).stem
    uses = Counter(emitter.pod for emitter in found)
    for emitter, node in found.items():
        label = emitter.pod or stem
        if uses[emitter.pod] > 1 and emitter.part:
            label += f"/{emitter.part}"
        for run in node.runs:
            run.name = label
        reading.nodes.append(node)
    if found and unwrapper.withheld:
        reading.mark_unread(
            Position(name, unwrapper.withheld),
            "journalctl left out a message, which may be a start-up line",
            "Save the log again with `journalctl --all`.",
        )
    return reading
