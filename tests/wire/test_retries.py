import json
import tracemalloc
import zlib

import pytest
from aiohttp import web

from kvfence.wire import incoming, retries
from kvfence.wire.messages import Ending
from tests.wire.helpers import SSE, WORD, answering, begin_stream, cut, fixed, send


async def dropped(request):
    request.transport.close()
    return web.Response()


def event(**error):
    return fixed(WORD + b"data: %b\n\n" % json.dumps({"error": error}).encode(), kind=SSE)


@pytest.mark.parametrize(
    "respond",
    [
        *(fixed({}, status) for status in (408, 409, 500, 502, 503, 504, 529)),
        fixed({}, 503, headers={"Retry-After": "3600", "Retry-After-Ms": "1"}),
        event(type="overloaded_error"),
        event(code=429),
        fixed(WORD, kind=SSE),
        cut,
        dropped,
    ],
)
async def test_a_passing_error_is_tried_again_and_leaves_no_text(respond):
    turns = iter([True, False])
    reply = await send(answering(respond, lambda request: next(turns)))
    assert (reply.ending, reply.attempts, reply.lost_attempts) == (Ending.OK, 2, 1)
    assert (reply.text, reply.error) == ((await send()).text, "")
    assert (await send(answering(respond))).attempts == retries.FEW_ATTEMPTS


@pytest.mark.parametrize(
    "respond",
    [
        *(fixed({}, status) for status in (400, 401, 404, 413, 501)),
        fixed({}, 500, headers={"x-should-retry": "false"}),
        fixed({"error": "Request too large: Limit 30,000, Requested 30,001."}, 429),
        event(code=400),
        fixed(b"{oops"),
    ],
)
async def test_a_lasting_error_is_sent_once(respond):
    assert (await send(answering(respond))).attempts == 1


async def test_a_close_after_the_last_event_is_no_error():
    async def respond(request):
        response = await begin_stream(request)
        last = {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9}}
        await response.write(WORD + b"data: %b\n\n" % json.dumps(last).encode())
        request.transport.close()
        return response

    reply = await send(answering(respond))
    assert (reply.ending, reply.attempts, reply.text) == (Ending.OK, 1, " word")


@pytest.mark.parametrize("shape", ["whole", "compressed", "one event", "many lines"])
async def test_a_huge_reply_is_not_held(shape):
    body, kind, headers = b'{"choices":[{"text":"%b"}]}' % (b"ab " * 5 * 2**20), SSE, None
    if shape == "one event":
        body = b"data: %b\n\n" % body
    elif shape == "many lines":
        body = b"data: %b\n" % (b"a" * 1000) * 15_000
    else:
        kind = "application/json"
    if shape == "compressed":
        body, headers = zlib.compress(body), {"Content-Encoding": "deflate"}

    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": kind, **(headers or {})})
        await response.prepare(request)
        for at in range(0, len(body), 2**16):
            await response.write(body[at : at + 2**16])
        return response

    tracemalloc.start()
    try:
        reply = await send(answering(respond))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (reply.ending, reply.attempts) == (Ending.BROKEN, 1)
    assert "4 MiB" in reply.error
    assert peak < 12 * 2**20


async def test_a_long_text_is_cut_and_is_no_answer():
    reply = await send(answering(fixed({"choices": [{"text": "ab " * 2**19}]})))
    assert (reply.ending, len(reply.text)) == (Ending.BROKEN, incoming.MAX_TEXT_CHARACTERS)
