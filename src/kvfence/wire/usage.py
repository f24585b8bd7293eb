"""Cached counts and server times, read wherever any known provider puts them."""

import re
from collections.abc import Iterable
from typing import Any

from multidict import CIMultiDictProxy

from kvfence.catalog.providers import presets
from kvfence.wire.dialects import count, dig
from kvfence.wire.messages import Reply

_ALL = presets().values()
_CACHED_FIELDS = {tuple(path.split(".")) for preset in _ALL for path in preset.cached_fields}
_CACHED_HEADERS = {name for preset in _ALL for name in preset.cached_headers}
_TIME_FIELDS = {tuple(k.split(".")): unit for p in _ALL for k, unit in p.time_fields.items()}
# Server-Timing comes last: any proxy on the way may have written it.
_TIME_HEADERS = sorted(
    {item: None for preset in _ALL for item in preset.time_headers.items()},
    key=lambda item: item[0] == "server-timing",
)
_HOLDERS = {path[0] for path in (*_CACHED_FIELDS, *_TIME_FIELDS)}
_PER_SECOND = {"s": 1, "ms": 1000}
_MOST_SECONDS = 86_400
_DURATION = re.compile(r';\s*dur="?([^",;\s]+)')


def read_headers(headers: CIMultiDictProxy[str], reply: Reply) -> None:
    values = (headers[name].strip() for name in _CACHED_HEADERS if name in headers)
    _note_cached((int(v) for v in values if re.fullmatch("[0-9]{1,12}", v)), reply)
    for name, unit in _TIME_HEADERS:
        if not (given := headers.getall(name, [])):
            continue
        if name == "server-timing":
            given = _DURATION.findall(",".join(given))
        if times := [s for value in given if (s := _seconds(value, unit)) is not None]:
            reply.server_seconds = max(times)  # the longest span holds the prefill
            return


def read_document(document: dict[str, Any], reply: Reply) -> None:
    """Take in a whole reply or one event, which may wrap a response or a message."""
    for holder in (document, document.get("response"), document.get("message")):
        if not isinstance(holder, dict) or _HOLDERS.isdisjoint(holder):
            continue
        _note_cached([dig(holder, *path) for path in _CACHED_FIELDS if path[0] in holder], reply)
        for path, unit in _TIME_FIELDS.items():
            if path[0] in holder and (seconds := _seconds(dig(holder, *path), unit)) is not None:
                reply.server_seconds = seconds
                break


def _note_cached(values: Iterable[object], reply: Reply) -> None:
    # The largest, because a zero in one place may only be a placeholder for a count in another.
    counts = (count(value) for value in (reply.cached_tokens, *values))
    reply.cached_tokens = max((n for n in counts if n is not None), default=None)


def _seconds(value: object, unit: str) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        seconds = float(value) / _PER_SECOND[unit]
    except (ValueError, OverflowError):
        return None
    return seconds if 0 <= seconds <= _MOST_SECONDS else None
