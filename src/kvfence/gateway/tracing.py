"""What ties a request to its log line and its trace: an id, and the W3C trace context."""

import os
import re
from collections.abc import Iterator, Mapping

_PARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-[^,]*)?"
).fullmatch
_MEMBER = re.compile(r"([a-z0-9][a-z0-9_*/@-]{0,255})=[ -+\--<>-~]{1,256}").fullmatch
_MAX_MEMBERS = 32
_MAX_STATE = 512


def request_ids() -> Iterator[str]:
    """Random ids, since a counter would tell a tenant how busy the others are."""
    while True:
        digits = os.urandom(3072).hex()  # one system call for many requests
        for start in range(0, len(digits), 24):
            yield f"req_{digits[start : start + 24]}"


def trace_id(headers: Mapping[str, str]) -> str | None:
    parent = _parent(headers)
    return parent and parent.split("-")[1]


def trace_headers(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """The caller's trace context, less whatever is not valid. That never fails a request."""
    if "traceparent" not in headers or not (parent := _parent(headers)):
        return []
    state = _state(headers.get("tracestate", ""))
    return [("traceparent", parent), *([("tracestate", state)] if state else [])]


def _parent(headers: Mapping[str, str]) -> str | None:
    match = _PARENT(headers.get("traceparent", ""))
    if not match or (match[1] == "00" and match[5]):
        return None
    return f"00-{match[2]}-{match[3]}-{match[4]}"  # a later version is read as far as 00 goes


def _state(header: str) -> str:
    members = [member for part in header.split(",") if (member := part.strip(" \t"))]
    if len(members) > _MAX_MEMBERS:
        return ""
    if len({match[1] for match in map(_MEMBER, members) if match}) != len(members):
        return ""
    while len(state := ",".join(members)) > _MAX_STATE:
        members.pop()
    return state
