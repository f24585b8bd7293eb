"""The tokens that each tenant uses, as the upstream reports them in its replies."""

from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from kvfence.gateway.http.relay import Rewriter
from kvfence.gateway.stamp.rewriter import MAX_HELD
from kvfence.wire.messages import Route

KINDS = ("prompt", "cached", "completion")

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**40)] | None
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Details(msgspec.Struct):
    cached_tokens: _Tokens = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    input_tokens: _Tokens = None
    output_tokens: _Tokens = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    # Anthropic's format leaves these two out of `input_tokens`.
    cache_read_input_tokens: _Tokens = None
    cache_creation_input_tokens: _Tokens = None


class _Nested(msgspec.Struct):
    usage: _Usage | None = None


class _Event(_Nested):
    """A whole reply, or one event of a stream."""

    response: _Nested | None = None
    message: _Nested | None = None
    choices: list[msgspec.Raw] | None = None


_event = msgspec.json.Decoder(_Event).decode


def metered(
    route: Route, body: bytes, inner: Rewriter | None, entry: dict[str, Any]
) -> tuple[bytes, "UsageMeter"]:
    """The body to send, and a filter for the reply that puts its usage in the log's `entry`."""
    asking = _ask_for_usage(body) if route in (Route.CHAT, Route.COMPLETIONS) else None
    return asking or body, UsageMeter(entry, inner, hide=asking is not None)


def _ask_for_usage(body: bytes) -> bytes | None:
    """These routes' streams report usage only on request. None if the body needs no change."""
    fields, yes = _members(body), msgspec.Raw(b"true")
    options: dict[str, msgspec.Raw] = {}
    with suppress(*_MALFORMED):
        options = _members(fields.get("stream_options", b"{}"))
    if fields.get("stream") != yes or options.get("include_usage") == yes:
        return None
    return msgspec.json.encode({**fields, "stream_options": {**options, "include_usage": True}})


class UsageMeter:
    """A stream filter that reads usage. With `hide`, it drops the event that we asked for."""

    def __init__(self, entry: dict[str, Any], inner: Rewriter | None, *, hide: bool) -> None:
        self._entry = entry
        self._inner = inner
        self._hide = hide
        self._whole: bool | None = None  # one JSON object, and not a stream
        self._held = bytearray()
        self._parts: dict[str, int] = {}

    def feed(self, chunk: bytes) -> bytes:
        if self._whole is None and (start := chunk.lstrip()):
            self._whole = start.startswith(b"{")
        if self._whole is False:
            chunk = self._lines(chunk)
        elif len(self._held) < MAX_HELD and self._whole:
            self._held += chunk
        return self._inner.feed(chunk) if self._inner else chunk

    def end(self) -> bytes:
        rest = bytes(self._held)
        if self._whole:
            self._read(rest)
        if self._whole or not self._passes(rest):
            rest = b""
        return self._inner.feed(rest) + self._inner.end() if self._inner else rest

    def _lines(self, chunk: bytes) -> bytes:
        cut = chunk.rfind(b"\n") + 1
        if not cut and len(self._held) < MAX_HELD:
            self._held += chunk
            return b""
        lines = bytes(self._held) + chunk[:cut]
        self._held[:] = chunk[cut:]
        if b'"usage"' not in lines:
            return lines
        return b"".join(line for line in lines.splitlines(keepends=True) if self._passes(line))

    def _passes(self, line: bytes) -> bool:
        event = self._read(line[5:]) if line.startswith(b"data:") else None
        return not (self._hide and event and event.usage and not event.choices)

    def _read(self, document: bytes) -> _Event | None:
        try:
            event = _event(document)
        except _MALFORMED:
            return None
        if usage := (event.response or event.message or event).usage:
            self._record(usage)
        return event

    def _record(self, usage: _Usage) -> None:
        details = usage.prompt_tokens_details or usage.input_tokens_details or _Details()
        # A stream's first and last events may each give some of the parts, or zeros for them.
        if usage.prompt_tokens or usage.input_tokens:
            self._parts["input"] = usage.prompt_tokens or usage.input_tokens or 0
        for name, count in (
            ("cached", details.cached_tokens),
            ("read", usage.cache_read_input_tokens),
            ("written", usage.cache_creation_input_tokens),
            ("output", usage.completion_tokens or usage.output_tokens),
        ):
            if count:
                self._parts[name] = count
        parts = Counter(self._parts)
        self._entry["usage"] = {
            "prompt_tokens": parts["input"] + parts["read"] + parts["written"],
            "cached_tokens": parts["cached"] or parts["read"],
            "completion_tokens": parts["output"],
        }


class UsageTotals:
    """Sums of the log's entries for the metrics. Tenants past the first `most` share one label."""

    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        self.tokens: Counter[tuple[str, str]] = Counter()
        self._labelled: set[str] = set()

    def add(self, entry: dict[str, Any], most: int) -> None:
        if len(self._labelled) < most:
            self._labelled.add(entry["tenant"])
        tenant = entry["tenant"] if entry["tenant"] in self._labelled else ""  # no id is empty
        usage, decision = entry.get("usage"), entry["decision"]
        if not decision.startswith("forwarded"):
            outcome = "refused"
        else:
            outcome = "metered" if usage and decision == "forwarded" else "unmetered"
        self.requests[tenant, outcome] += 1
        for kind in KINDS if usage else ():
            self.tokens[tenant, kind] += entry["usage"][f"{kind}_tokens"]
