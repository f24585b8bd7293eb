"""Messages about one request, or about a defence that is or is not at work."""

import re
from dataclasses import replace

from kvfence.check.facts import Event, EventKind, Position, Program
from kvfence.check.sources.log.header import REJECTION, LogMessage
from kvfence.check.sources.log.node_log import NodeLog

_MAX_ID = 256
_MAX_SHOWN = 600
_N = r"\d{1,18}"
_OVER = " exceeds the maximum number of tokens: "
_VIOLATION = r"['\"].*: (?:no_seal|bad_seal|stale_tag|overwritten)\s*$"
# A number counts only with what follows it, so that a cut one is never read as whole.
_PATTERNS = {
    EventKind.REJECTED: (
        rf"Input length \((?P<tokens>{_N}) tokens\) exceeds(?: the maximum allowed length"
        rf" \((?P<limit>{_N}) tokens\)(?:.*?, self\.rid=(?P<q>['\"])(?P<id>.*)(?P=q)\s*$)?)?",
        rf"Request (?P<id>.*){_OVER}(?:(?P<tokens>{_N}) >(?: (?P<last>{_N})$)?)?",
    ),
    EventKind.TRUNCATED: (
        r"Request length is longer than the KV cache pool size(?:.*?"
        rf"input_ids\)=(?P<tokens>{_N}),(?: max_req_input_len=(?P<limit>{_N})\.)?)?",
        rf"The input \((?P<tokens>{_N}) tokens\) is longer than the maximum allowed length"
        rf"(?: \((?P<limit>{_N}) tokens on this server\)\. Truncating)?",
    ),
    EventKind.RELEASE_TIMEOUT: (r"Deferred KV release for room (?P<room>\S+) timed out",),
    EventKind.CHECKSUM_SKIPPED: (r"KV checksum skipped",),
    EventKind.CANARY_INSTALLED: (r"install_canary: ",),
    EventKind.GUARD_ACTIVE: (r"kvfence guard active: mode=(?P<mode>enforce|observe)\b",),
    EventKind.GUARD_FAILED: (r"kvfence guard failed",),
    EventKind.GUARD_REFUSED: (rf"kvfence guard refused {_VIOLATION}",),
    EventKind.GUARD_OBSERVED: (rf"kvfence guard would refuse {_VIOLATION}",),
    EventKind.GUARD_DRAINING: (r"kvfence guard draining: ",),
}
_EVENTS = [(kind, re.compile(p, re.DOTALL)) for kind, group in _PATTERNS.items() for p in group]
_GOOD_NEWS = (EventKind.GUARD_ACTIVE, EventKind.CANARY_INSTALLED)
_GUARD = {kind for kind in EventKind if kind.startswith("guard-")}
_BROKEN_ID = re.compile(rf"{_OVER}(?P<tokens>{_N}) > (?P<last>{_N})$")
# Lines that hold a caller's words.
_QUOTING = re.compile(r'Receive: |Finish: |Received request |INFO: +\S+ - "(?!.*" \d{3} .*exceeds)')
# A quoted rejection never ends its line. One that another process wrote into a cut line does.
_REJECTION_END = re.compile(r"truncate\., self\.rid='[^']*'$")
_DATA_PARALLEL = re.compile(r" DP ?\d+")


def read_event(log: NodeLog, message: LogMessage, *, trusted: bool) -> bool:
    """Record the message if it is an event. Bad news counts even on a line that is not trusted."""
    for kind, pattern in _EVENTS:
        if found := pattern.match(message.text):
            if kind is EventKind.GUARD_ACTIVE:
                # The guard writes it before any caller can, and SGLang logs a caller's id raw.
                forgeable = Program.SGLANG in (message.program, log.run.node.program)
                trusted = log.run.is_starting(message.line.number) or (trusted and not forgeable)
            if trusted or kind not in _GOOD_NEWS:
                _record(log, message, kind, found)
            if " across cluster]" in message.text and REJECTION.search(message.text):
                log.mark_unread(
                    message.line.number,
                    "Ray left out other actors' rejections as repeats of this one",
                    "Give each actor's own log file, or run with RAY_DEDUP_LOGS=0.",
                )
            return True
    # SGLang writes this rid unescaped, so a line break in it moves the rest to another line.
    if _OVER in message.text and (found := _BROKEN_ID.search(message.text)):
        _record(log, message, EventKind.REJECTED, found)
        log.mark_unread(
            message.line.number,
            "a rejection does not start its line: a request's id may hold line breaks",
            "Read the lines before it, which a caller may have written, and remove any such.",
        )
        return True
    quoted = _QUOTING.match(message.text) and not _REJECTION_END.search(message.text)
    if not quoted and (found := REJECTION.search(message.text)):
        if log.run.node.program is Program.VLLM or message.program is Program.VLLM:
            return False
        at = message.place(found)
        log.record(Event(EventKind.UNREAD_REJECTION, Position(at.file, at.line), message.time))
        return True
    return False


def _record(log: NodeLog, message: LogMessage, kind: EventKind, found: re.Match[str]) -> None:
    parts = found.groupdict()
    tokens = _number(parts.get("tokens"))
    limit = _number(parts.get("limit") or (parts.get("last") if message.line.whole else None))
    request = parts.get("id")
    if request and len(request) > _MAX_ID:
        request = None
    at = message.place(found)
    if len(at.text) > _MAX_SHOWN:
        start, end = min(at.start, _MAX_SHOWN), min(at.end, _MAX_SHOWN)
        at = replace(at, text=at.text[:_MAX_SHOWN], start=start, end=end)
    if program := message.program if kind in _GUARD else Program.SGLANG:
        log.identify(program, at)
    if message.program is Program.SGLANG and log.run.node.program is Program.VLLM:
        log.mark_unread(
            at.line,
            "an SGLang node's line follows the start-up of a vLLM node",
            "Give each node's log as its own file.",
        )
    if kind is EventKind.TRUNCATED and tokens and limit and tokens <= limit:
        return  # logged at the limit too, where nothing is cut
    # Data-parallel ranks serve different requests; all other ranks share theirs.
    group = _DATA_PARALLEL.search(message.rank)
    key = (kind, request, parts.get("room"), parts.get("mode"), tokens, group and group[0])
    if not log.is_echo(key, message.rank):
        log.record(Event(kind, at, message.time, request, tokens, limit))


def _number(digits: str | None) -> int | None:
    return int(digits) if digits else None
