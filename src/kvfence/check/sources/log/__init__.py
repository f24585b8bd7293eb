"""Logs of SGLang, vLLM and their routers.

`scan` picks the few lines worth reading, `wrappers` undoes what a log collector did to them,
`order` puts them oldest first, `messages` says what each means, and `node_log` keeps the outcome
for each node.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from kvfence.check.facts import Position, Reading
from kvfence.check.sources.log import documents, scan
from kvfence.check.sources.log.emitters import Emitter
from kvfence.check.sources.log.header import MESSAGE, split
from kvfence.check.sources.log.messages import read_message
from kvfence.check.sources.log.node_log import NodeLog
from kvfence.check.sources.log.nodes import by_launcher, nodes_of
from kvfence.check.sources.log.order import oldest_first
from kvfence.check.sources.log.wrappers import Unwrapper
from kvfence.errors import InputError

MAX_EMITTERS = 20_000
_HEAD = 1 << 16
# A script or a manifest may quote a log, as a pod's status does, and must not be taken for one.
_SOURCE = re.compile(rb"\A#!|^(?:- )?apiVersion:|^services:\s*$", re.M)
_OBJECT = re.compile(rb'[\s\[]*\{\s*"(?:apiVersion" ?:|kind" ?: ?"[A-Z]\w+",\s*"apiVersion")')
_LOST = {
    "withheld": (
        "journalctl left out a message, which may be a start-up line",
        "Save the log again with `journalctl --all`.",
    ),
    "gzip": ("a gzip file was joined to this log", "Give each file apart, or use `zcat -f`."),
    "long": ("a JSON record is too long to read whole", "Export the log with a record a line."),
    "encoded": (
        "this record holds an engine's log in base64",
        "Decode the records, as with jq's @base64d, and give the result.",
    ),
}


def read_log(name: str, stream: BinaryIO) -> Reading:
    """Read a UTF-8 log of any size in one pass."""
    reading = Reading()
    logs: dict[Emitter, NodeLog] = {}
    head = stream.read(max(scan.BLOCK, _HEAD))
    first = (head[at : at + scan.BLOCK] for at in range(0, len(head), scan.BLOCK))
    blocks: Iterator[bytes] = chain(first, iter(lambda: stream.read(scan.BLOCK), b""))
    if _OBJECT.match(head):
        return reading
    if documents.is_document(head):
        blocks = documents.as_lines(name, blocks)
    is_source = bool(_SOURCE.search(head, 0, 1 << 12))
    unwrapper = Unwrapper(any_prefix=not is_source)

    def has_role(emitter: Emitter) -> bool:
        return emitter in logs and logs[emitter].has_role

    lines = scan.Scanner(unwrapper, has_role).lines(blocks)
    for message in by_launcher(oldest_first(split(name, line) for line in lines)):
        line = message.line
        if line.emitter not in logs:
            if len(logs) == MAX_EMITTERS:
                raise InputError(f"{name}:{line.number}: over {MAX_EMITTERS:,} pods in one log")
            logs[line.emitter] = NodeLog(name, reading)
        read_message(logs[line.emitter], message)

    reading.nodes += nodes_of(name, logs)
    for why, number in unwrapper.lost.items():
        if reading.nodes or (why == "encoded" and not is_source):
            reading.mark_unread(Position(name, number), *_LOST[why], may_be_log=True)
    return reading


def looks_like_log(text: str) -> bool:
    """Whether an engine wrote lines of this text, though perhaps none that describe it."""
    if text.startswith("#!"):
        return False
    lines = (line[:1000] for line in text[:_HEAD].split("\n") if not line.lstrip().startswith("#"))
    return any(found and not found["bare"] for found in map(MESSAGE.search, lines))
