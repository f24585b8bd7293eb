from types import SimpleNamespace

import pytest

from kvfence.wire import body
from kvfence.wire.dialects import MalformedReplyError

STREAM = '\ufeffdata: "é"\n\n: ping\n\nevent: x\ndata:[1,\ndata: 2]\nid: 7\n\ndata:\n\ndata: [DONE]'
EVENTS = ['"é"'.encode(), b"[1,\n2]", b"[DONE]"]


async def events(chunks):
    async def iter_any():
        for chunk in filter(None, chunks):
            yield chunk

    response = SimpleNamespace(content=SimpleNamespace(iter_any=iter_any))
    return [event async for event in body.read_events(response)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("tail", ["", "\n", "\n\n"])
async def test_a_stream_may_be_split_at_any_byte(line_end, tail):
    stream = (STREAM + tail).replace("\n", line_end).encode()
    for at in range(len(stream)):
        assert await events([stream[:at], stream[at:]]) == EVENTS
    assert await events([bytes([byte]) for byte in stream]) == EVENTS


async def test_a_line_with_no_end_is_given_up(monkeypatch):
    monkeypatch.setattr(body, "MAX_DOCUMENT_BYTES", 1000)
    with pytest.raises(MalformedReplyError, match="does not end"):
        await events(iter(lambda: b"x" * 100, None))
