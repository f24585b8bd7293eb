"""What a request says about its own scope, beyond its key and the salt that the parser gives."""

import json
import re
from collections.abc import Iterator, Mapping

from kvfence.sim.config import Fault, SimConfig
from kvfence.sim.request import ScopeClaims

_BODY_FAULTS = frozenset({Fault.EXTRA_KEY, Fault.DUPLICATE_KEY, Fault.ESCAPED_KEY})
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TOKEN = re.compile(rf"(?P<key>{_STRING})(?:\s*:\s*(?P<value>{_STRING})?)?|[\[\]{{}}]")


def read_claims(body: bytes, headers: Mapping[str, str], config: SimConfig) -> ScopeClaims:
    """`body` has been parsed already, so it is a well-formed JSON object."""
    literal: list[str] = []
    escaped = extra_key = None
    for spelling, value in _string_members(body) if config.faults & _BODY_FAULTS else ():
        if spelling == '"cache_salt"':
            literal.append(value)
        elif (key := json.loads(spelling, strict=False)) == "cache_salt":
            escaped = value
        elif key == "extra_key":
            extra_key = value
    return ScopeClaims(
        tenant=headers.get("x-tenant-id"),
        extra_key=extra_key,
        duplicate_salt=literal[-1] if len(literal) > 1 else None,
        escaped_salt=escaped,
    )


def _string_members(body: bytes) -> Iterator[tuple[str, str]]:
    """The top-level members that hold strings: each key as it was spelt, and its value."""
    depth = 0
    for token in _TOKEN.finditer(body.decode(errors="replace")):
        if token["key"] is None:
            depth += 1 if token[0] in "[{" else -1
        elif depth == 1 and token["value"]:
            yield token["key"], json.loads(token["value"], strict=False)
