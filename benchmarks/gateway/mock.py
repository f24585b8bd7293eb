"""A light upstream whose replies show what reached it: python -m benchmarks.gateway.mock PORT ACKS

The first word of a prompt is its tag, `PACE-NAME`. A reply opens with a receipt for the prompt and
the salt. A stream goes on with pieces made from the tag, `max_tokens` in all, at its pace:

    acked   one piece for each line with the tag on the port ACKS, so that none are coalesced
    burst   all at once
    flood   all at once, and each piece is large
"""

import asyncio
import sys
import zlib
from collections.abc import Iterator
from typing import cast

import httptools
import msgspec
import uvloop

MODEL = "m"
LIMIT = 10**8
FLOOD_REPEATS = 1000
SLOW_COUNT = "slow-to-count"  # a prompt with this word takes SLOW_SECONDS at /tokenize
SLOW_SECONDS = 0.5

_REPLY = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
_USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
_MODELS = {"object": "list", "data": [{"id": MODEL, "object": "model", "max_model_len": LIMIT}]}
_HEAD = b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)

_waiting: dict[str, "_Connection"] = {}
_counts = {"tokenize": 0, "slow counts": 0}


def receipt(prompt: str) -> str:
    return f"{len(prompt)}/{zlib.crc32(prompt.encode()):x}"


def piece(tag: str, number: int) -> str:
    return f" {tag}.{number}" * (FLOOD_REPEATS if tag.startswith("flood") else 1)


class _Message(msgspec.Struct):
    content: str


class _Chat(msgspec.Struct):
    messages: list[_Message]
    stream: bool = False
    max_tokens: int = 1
    cache_salt: str = ""


def _frame(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _event(delta: dict[str, str], finish: str | None = None) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {**_REPLY, "object": "chat.completion.chunk", "choices": choices}
    return _frame(msgspec.json.encode(chunk))


def _stream(opening: str, tag: str, pieces: int) -> Iterator[bytes]:
    yield _STREAM_HEAD + _event({"role": "assistant", "content": opening})
    for number in range(pieces):
        yield _event({"content": piece(tag, number)})


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._tag = ""
        self._body: list[bytes] = []
        self._rest: Iterator[bytes] = iter(())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write

    def connection_lost(self, exc: Exception | None) -> None:
        self._write = lambda data: None
        if _waiting.get(self._tag) is self:
            del _waiting[self._tag]

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url.decode()

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._body)
        self._path, self._body = "", []
        if path == "/v1/chat/completions":
            self._chat(msgspec.json.decode(body, type=_Chat))
        elif path.endswith("/tokenize"):
            _counts["tokenize"] += 1
            # Engines send every id, and reading past them is part of the cost.
            count = len(body) // 4
            ids = b"12345," * (count - 1) + b"1"
            reply = b'{"count":%d,"max_model_len":%d,"tokens":[%b]}' % (count, LIMIT, ids)
            if SLOW_COUNT.encode() in body[:1000]:
                _counts["slow counts"] += 1
                asyncio.get_running_loop().call_later(SLOW_SECONDS, self._send, reply)
            else:
                self._send(reply)
        elif path == "/v1/models":
            self._send(msgspec.json.encode(_MODELS))
        elif path == "/health":
            self._send(msgspec.json.encode({**_counts, "streams": len(_waiting)}))
        else:
            self._send(b"{}", 404)

    def _send(self, body: bytes, status: int = 200) -> None:
        self._write(_HEAD % (status, len(body)) + body)

    def _chat(self, chat: _Chat) -> None:
        prompt = chat.messages[-1].content
        opening = f"{receipt(prompt)}:{chat.cache_salt}"
        if not chat.stream:
            message = {"role": "assistant", "content": opening}
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            reply = {**_REPLY, "object": "chat.completion", "choices": choices, "usage": _USAGE}
            self._send(msgspec.json.encode(reply))
            return
        self._tag = prompt[: prompt.index(" ")]
        self._rest = _stream(opening, self._tag, chat.max_tokens - 1)
        _waiting[self._tag] = self
        while self.advance() and not self._tag.startswith("acked"):
            pass

    def advance(self) -> bool:
        """Send the stream's next event, and say whether any remain."""
        if event := next(self._rest, None):
            self._write(event)
            return True
        self._write(_event({}, "stop") + _frame(b"[DONE]") + b"0\r\n\r\n")
        del _waiting[self._tag]
        return False


async def _take_acks(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async for line in reader:
        if connection := _waiting.get(line.decode().strip()):
            connection.advance()
    writer.close()


async def _serve(port: int, acks: int) -> None:
    loop = asyncio.get_running_loop()
    async with await asyncio.start_server(_take_acks, "127.0.0.1", acks):
        server = await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096)
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), int(sys.argv[2])))
