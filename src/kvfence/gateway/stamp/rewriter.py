"""Seal the ids in a reply of the responses route, and take the marker out of its echo."""

import re
from collections.abc import Callable

import msgspec

from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.ids import seal

MAX_HELD = 128 * 2**20  # one event, or one unstreamed reply, with its echo of the request

# Members stay raw, so that what the model wrote is never decoded or written again.
_Members = dict[str, msgspec.Raw]
_members = msgspec.json.Decoder(_Members).decode
_encode = msgspec.json.encode
_ANY_MARKER = re.compile(rb"\[[0-9a-f]{24}\]\\n")
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)


class _Usage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = -1
    # SGLang's stored responses can have chat's names.
    prompt_tokens: int = 0
    completion_tokens: int = -1


class IdRewriter:
    """A stream filter. What it cannot read passes unchanged: an unsealed id is never taken back."""

    def __init__(
        self, key: str | tuple[str, ...], place: str, tokens: int, previous: str | None, marker: str
    ) -> None:
        self._key = key
        self._place = place
        self._tokens = tokens
        self._previous = previous
        self._marker = marker
        self.on_size: Callable[[str, int], None] | None = None  # a stream's id and its tokens
        self._held = bytearray()
        self._whole: bool | None = None  # one JSON object, as even a stream's error is

    def feed(self, chunk: bytes) -> bytes:
        if self._whole is None and (start := chunk.lstrip()):
            self._whole = start.startswith(b"{")
        cut = 0 if self._whole else chunk.rfind(b"\n") + 1
        if not cut:
            self._held += chunk
            if len(self._held) > MAX_HELD:
                raise Refusal(502, "reply_too_large", "The upstream's reply is too large.")
            return b""
        lines = chunk[:cut]
        if self._held:
            lines = bytes(self._held) + lines
        self._held[:] = chunk[cut:]
        if b'"response"' not in lines and b'"response_id"' not in lines:
            return lines
        return b"\n".join(map(self._line, lines.split(b"\n")))

    def end(self) -> bytes:
        rest = bytes(self._held)
        self._held.clear()
        if not self._whole:
            return self._line(rest)
        try:
            response = _members(rest)
            if "id" not in response:
                return rest
            return self._response(response, used_tokens(response) or self._tokens)
        except _MALFORMED:
            return rest

    def _line(self, line: bytes) -> bytes:
        if not line.startswith(b"data:"):
            return line
        try:
            event = _members(line[5:])
            if "response" not in event and "response_id" not in event:
                return line
            if "response" in event:
                response = _members(event["response"])
                event["response"] = msgspec.Raw(self._response(response, self._tokens))
                if self.on_size and "id" in response and (used := used_tokens(response)):
                    self.on_size(msgspec.json.decode(response["id"], type=str), used)
            self._seal(event, "response_id", self._tokens)
        except _MALFORMED:
            return line
        return b"data: " + _encode(event) + (b"\r" if line.endswith(b"\r") else b"")

    def _response(self, response: _Members, tokens: int) -> bytes:
        self._seal(response, "id", tokens)
        if self._previous and "previous_response_id" in response:
            response["previous_response_id"] = msgspec.Raw(_encode(self._previous))
        if self._marker:
            alone = _encode(self._marker)
            for name in response.keys() & {"instructions", "tools"}:
                echo = bytes(response[name])
                added = name == "instructions" and echo == alone
                response[name] = msgspec.Raw(b"null" if added else echo.replace(alone[1:-1], b""))
        return _encode(response)

    def _seal(self, members: _Members, name: str, tokens: int) -> None:
        if name in members and isinstance(found := msgspec.json.decode(members[name]), str):
            members[name] = msgspec.Raw(_encode(seal(found, self._key, self._place, tokens)))


def rewrite_stored(
    body: bytes, name: str, sealed: str, keys: tuple[str, ...], place: str, *, marked: bool
) -> bytes:
    """The upstream's stored response `name`, as the caller who knows it as `sealed` may see it."""
    try:
        response = _members(body)
        if msgspec.json.decode(response.get("id", b"")) != name:
            raise ValueError
        previous = msgspec.json.decode(response.get("previous_response_id", b"null"))
    except _MALFORMED:
        raise Refusal(502, "upstream_broken", "The model did not answer.") from None
    response["id"] = msgspec.Raw(_encode(sealed))
    if isinstance(previous, str):
        response["previous_response_id"] = msgspec.Raw(_encode(seal(previous, keys, place, 0)))
    # The salt may have changed since, so the marker is known only by its form.
    for field in response.keys() & {"instructions", "tools"} if marked else ():
        echo = _ANY_MARKER.sub(b"", bytes(response[field]))
        response[field] = msgspec.Raw(b"null" if echo == b'""' else echo)
    return _encode(response)


def used_tokens(response: _Members) -> int:
    """The size of the conversation that ends with `response`, or 0 if it does not say."""
    try:
        usage = msgspec.json.decode(response.get("usage", b""), type=_Usage)
    except _MALFORMED:
        return 0
    read = usage.input_tokens or usage.prompt_tokens
    written = max(usage.output_tokens, usage.completion_tokens)
    return read + written if read > 0 and written >= 0 else 0
