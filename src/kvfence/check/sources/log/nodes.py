"""From each emitter's lines to the nodes of a log."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from kvfence.check.facts import Event, EventKind, Node, Program, Role
from kvfence.check.sources.log.emitters import Emitter
from kvfence.check.sources.log.header import LogMessage
from kvfence.check.sources.log.node_log import NodeLog

_SUSPECT = {EventKind.REJECTED, EventKind.TRUNCATED, EventKind.UNREAD_REJECTION}
_GOOD_NEWS = {EventKind.GUARD_ACTIVE, EventKind.CANARY_INSTALLED}
_MODE = re.compile(r"server_args=.*?disaggregation_mode(?:': |=)'(\w+)'")


def by_launcher(messages: Iterator[LogMessage]) -> Iterator[LogMessage]:
    """Ray's actors and Slurm's tasks are ranks of one node, until two start in different roles."""
    first: dict[Emitter, tuple[str, str]] = {}
    several: set[Emitter] = set()
    for message in messages:
        emitter, launcher = message.line.emitter, message.header["launcher"].strip(" :()[]")
        if launcher and (mode := _MODE.match(message.text)):
            earlier = first.setdefault(emitter, (launcher, mode[1]))
            if launcher != earlier[0] and mode[1] != earlier[1]:
                several.add(emitter)
        if emitter in several and launcher != first[emitter][0]:
            own = emitter._replace(scope=f"{emitter.scope} {launcher or 'launcher'}".strip())
            message.line = message.line._replace(emitter=own)
        yield message


def nodes_of(name: str, logs: dict[Emitter, NodeLog]) -> list[Node]:
    if any(log.run.node.program for log in logs.values()):
        for log in logs.values():
            # Alone, such words may be prose. Beside an engine's lines, they are someone's.
            if log.run.node.events:
                log.identify(Program.SGLANG, log.run.node.events[0].at)
    found = {emitter: node for emitter, log in logs.items() if (node := log.finish())}
    started = [e for e, node in found.items() if logs[e].run.arguments or node.earlier_runs]
    if len(started) == 1 and len({emitter.pod for emitter in found} - {""}) <= 1:
        (first,) = started
        for emitter in [e for e in found if e != first and _may_be_one(first, e)]:
            follows = logs[emitter].lines[0] >= logs[first].lines[-1]
            if _continue(found[first], found[emitter], follows=follows):
                del found[emitter]
    stem = PurePath(name.removesuffix(".gz")).stem
    pods, parts = Counter(e.pod for e in found), Counter(e[:2] for e in found)
    for emitter, node in found.items():
        _doubt_roles(node)
        for run in node.earlier_runs:
            run.may_overlap = not emitter.pod
        part = emitter.part if pods[emitter.pod] > 1 else ""
        scope = emitter.scope if parts[emitter[:2]] > 1 else ""
        for run in node.runs:
            run.name = "/".join(filter(None, (emitter.pod or stem, part, scope)))
    return list(found.values())


def _doubt_roles(node: Node) -> None:
    """Two engines that share one stream look like a restart, with the later one's role."""
    prefill = None
    for run in node.runs:
        if run.role and run.role.value is Role.PREFILL:
            prefill = run
        elif prefill and (event := next((e for e in run.events if e.kind in _SUSPECT), None)):
            prefill.events.append(Event(EventKind.UNREAD_REJECTION, event.at, event.time))


def _may_be_one(first: Emitter, other: Emitter) -> bool:
    return all(a == b or not (a and b) for a, b in zip(first, other, strict=True))


def _continue(node: Node, rest: Node, *, follows: bool) -> bool:
    """Add lines with another prefix and no start-up to the log's only node, if that is safe.

    They may be another pod's, so they never get a role or a guard that would clear a rejection.
    """
    role, stated = node.role and node.role.value, rest.role and rest.role.value
    if node.program is not rest.program or stated not in (None, role):
        return False
    if any(event.kind in _SUSPECT for event in rest.events):
        guarded = any(event.kind is EventKind.GUARD_ACTIVE for event in node.events)
        if guarded or (role is not Role.PREFILL and stated is None):
            return False
    if not follows and (rest.pool_tokens or rest.version):
        return False
    if node.pool_tokens and rest.pool_tokens:
        return False
    node.events += (event for event in rest.events if event.kind not in _GOOD_NEWS)
    node.events.sort(key=lambda event: event.time or "")
    node.events_left_out += rest.events_left_out
    node.pool_tokens = node.pool_tokens or rest.pool_tokens
    node.context_length = node.context_length or rest.context_length
    node.version, node.device = node.version or rest.version, node.device or rest.device
    node.flags.update(rest.flags)
    node.env.update(rest.env)
    node.shown_env |= rest.shown_env
    node.last_seen = max(node.last_seen or "", rest.last_seen or "") or None
    return True
