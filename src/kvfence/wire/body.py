"""Reading a response's body, whole or as server-sent events, within a limit."""

import codecs
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from kvfence.wire.dialects import MalformedReplyError

MAX_BODY_BYTES = 16 * 2**20  # of a stream, which is never held whole
MAX_DOCUMENT_BYTES = 4 * 2**20  # of a whole body or one event: decoded, it can take 25 times this


class StreamCutError(MalformedReplyError):
    """The reply began well, and then failed or stopped."""


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise MalformedReplyError(f"the reply does not end within {limit >> 20} MiB")


async def _chunks(response: aiohttp.ClientResponse, limit: int) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.content.iter_any():
        size += len(chunk)
        _require_within(size, limit)
        yield chunk


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in _chunks(response, MAX_DOCUMENT_BYTES)])


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """The lines that each chunk completes."""
    pending = bytearray()
    after_return = False
    async for chunk in _chunks(response, MAX_BODY_BYTES):
        fresh = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r")
        lines = fresh.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        pending += lines[0]
        _require_within(len(pending), MAX_DOCUMENT_BYTES)
        if len(lines) > 1:
            lines[0], pending = bytes(pending), bytearray(lines.pop())
            yield lines
    yield [bytes(pending), b""]  # some servers leave out the blank line that ends the last event


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event."""
    data = bytearray()
    failed = False
    async for lines in _lines(response):
        for line in lines:
            if line:
                name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
                if name == b"data":
                    data += value.strip() + b"\n"
                    _require_within(len(data), MAX_DOCUMENT_BYTES)
                elif name == b"event":
                    failed = value.strip() == b"error"
                continue
            if event := bytes(data.strip()):
                yield event
            if failed:  # only now, since its data may have said why
                raise StreamCutError("the stream reported an error")
            data.clear()


def decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise MalformedReplyError(f"the reply is {describe(body)}") from None


def describe(body: bytes) -> str:
    """Name a body that is not JSON without quoting it."""
    if not body.strip():
        return "empty"
    return "an HTML page, not an API's JSON" if is_markup(body) else "not valid JSON"


def is_markup(body: bytes) -> bool:
    return body.lstrip().startswith(b"<")
