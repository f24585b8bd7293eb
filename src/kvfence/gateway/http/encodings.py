"""Unpacks a request's body, a step at a time."""

import asyncio
import zlib
from collections.abc import Callable

from kvfence.gateway.refusal import Refusal

_GZIP = ("gzip", "x-gzip")
ENCODINGS = (*_GZIP, "deflate")

_PACKED_STEP = 2**16
_UNPACKED_STEP = 2**18
_MOST_MEMBERS = 1024  # a gzip file may be several, end to end


async def unpack(encoding: str, packed: bytes, count: Callable[[int], None]) -> bytes:
    """`count` is told the size so far, and raises to stop. Others run between the steps."""
    if encoding in _GZIP:
        window = 16 + zlib.MAX_WBITS
    else:  # some clients leave zlib's header off
        has_header = packed and packed[0] & 15 == 8 and int.from_bytes(packed[:2]) % 31 == 0
        window = zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
    parts, size, at, members = [], 0, 0, 1
    stream = zlib.decompressobj(window)
    while True:
        step = packed[at : at + _PACKED_STEP]
        try:
            part = stream.decompress(step, _UNPACKED_STEP)
        except zlib.error:
            break
        at += len(step) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
        size += len(part)
        count(size)
        parts.append(part)
        if stream.eof:
            if at == len(packed):
                return b"".join(parts)
            if encoding not in _GZIP or members == _MOST_MEMBERS:
                break
            stream, members = zlib.decompressobj(window), members + 1
        elif not (step or part):
            break
        await asyncio.sleep(0)
    raise Refusal(400, "body_encoded", f"The body is not valid {encoding}.")
