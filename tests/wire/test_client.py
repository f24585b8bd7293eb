import asyncio
import json

import pytest

from kvfence.wire import retries
from kvfence.wire.account import Account
from kvfence.wire.messages import Ending, Route
from tests.wire.helpers import (
    HTML,
    SSE,
    WORD,
    answering,
    begin_stream,
    cut,
    endless,
    fixed,
    send,
)

DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize("route", [route for route in Route if route.generates])
async def test_a_stream_and_a_whole_reply_agree(route):
    whole, streamed = [await send(route=route, stream=stream) for stream in (False, True)]
    assert whole.ending is streamed.ending is Ending.OK
    assert "amber kettle violin" in whole.text
    assert (whole.text, whole.prompt_tokens) == (streamed.text, streamed.prompt_tokens)
    assert whole.prompt_tokens > 0
    assert whole.first_token_seconds is None
    assert streamed.first_token_seconds is not None


async def test_reasoning_is_part_of_the_text():
    message = {"reasoning_content": "hm", "content": [{"type": "text", "text": "yes"}]}
    reply = await send(answering(fixed({"choices": [{"message": message}]})), route=Route.CHAT)
    assert (reply.text, reply.prompt_tokens) == ("hm\nyes", None)


@pytest.mark.parametrize(
    ("respond", "ending", "says"),
    [
        (fixed(HTML, kind="text/html"), Ending.BROKEN, "HTML page"),
        (fixed(HTML, 502, "text/html"), Ending.SERVER_ERROR, "HTML page"),
        (fixed(HTML, 400, "text/html"), Ending.BROKEN, "HTML page"),
        (fixed(b""), Ending.BROKEN, "empty"),
        (fixed(b"\xff\x00"), Ending.BROKEN, "not valid JSON"),
        (fixed(b"[" * 100_000), Ending.BROKEN, "not valid JSON"),
        (fixed([1]), Ending.BROKEN, "not a JSON object"),
        (fixed({"choices": []}), Ending.BROKEN, "no choices"),
        (fixed({"choices": [{"finish_reason": "abort"}]}), Ending.BROKEN, "abort"),
        (fixed({"error": {"message": "too long", "code": 400}}), Ending.REFUSED, "too long"),
        (fixed({"detail": "who?"}, 401), Ending.DENIED, "who?"),
        (fixed(b"no healthy upstream", 503), Ending.SERVER_ERROR, "no healthy upstream"),
        (fixed(WORD, kind=SSE), Ending.BROKEN, "stopped before its end"),
        (fixed(DONE, kind=SSE), Ending.BROKEN, "stopped before its end"),
        (fixed(WORD + b"data: {oops\n\n" + DONE, kind=SSE), Ending.BROKEN, "not valid JSON"),
        (fixed(WORD + b'data: {"error":"oom"}\n\n' + DONE, kind=SSE), Ending.BROKEN, "oom"),
        (fixed(WORD + b"event: error\ndata: {}\n\n" + DONE, kind=SSE), Ending.BROKEN, "error"),
        (cut, Ending.BROKEN, "connection broke"),
        (endless, Ending.BROKEN, "past max_tokens"),
    ],
)
async def test_a_bad_reply_is_named(respond, ending, says):
    reply = await send(answering(respond))
    assert reply.ending is ending
    assert says in reply.error


async def test_keep_alive_comments_do_not_put_off_the_timeout():
    async def respond(request):
        response = await begin_stream(request)
        while True:
            await response.write(b": ping\n\n")
            await asyncio.sleep(0.01)

    assert (await send(answering(respond), timeout=0.1)).ending is Ending.TIMEOUT


async def test_a_redirect_is_not_followed():
    paths = []
    redirect = fixed(b"", 307, headers={"Location": "/elsewhere"})
    reply = await send(answering(redirect, lambda request: not paths.append(request.path)))
    assert paths == ["/v1/completions"]
    assert reply.ending is Ending.BROKEN
    assert "redirect" in reply.error


@pytest.mark.parametrize("wait", ["0", "0.01", "Sun, 06 Nov 1994 08:49:37 GMT", "soon"])
async def test_a_429_is_tried_again(wait):
    turns = iter([True, True, False])
    throttle = fixed({"error": "slow down"}, 429, headers={"Retry-After": wait})
    reply = await send(answering(throttle, lambda request: next(turns)))
    assert (reply.ending, reply.attempts, reply.error) == (Ending.OK, 3, "")


@pytest.mark.parametrize(
    ("wait", "attempts"),
    [("0", retries.MAX_ATTEMPTS), ("3600", 1), ("Fri, 31 Dec 2999 23:59:59 GMT", 1)],
)
async def test_a_lasting_429_is_given_up(wait, attempts):
    reply = await send(answering(fixed({}, 429, headers={"Retry-After": wait})))
    assert (reply.ending, reply.attempts) == (Ending.THROTTLED, attempts)


async def test_nothing_is_sent_while_retry_after_runs():
    seen = []
    throttle = fixed({}, 429, headers={"Retry-After": "100"})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(send(answering(throttle, lambda r: not seen.append(r))), 0.2)
    assert len(seen) <= 1


async def test_an_account_sends_its_own_headers_and_fields():
    seen = []

    async def respond(request):
        seen.append((request.headers.getall("Authorization"), (await request.json())["user"]))
        return await fixed({})(request)

    account = Account("A", "key", {"authorization": "Token t"}, {"user": "acme"})
    await send(answering(respond), account=account)
    assert seen == [(["Token t"], "acme")]


STRANGER = b'data: {"choices":[{"text":"a diagnosis of gout"}]}\n\n'
QUOTED = b"data: %b\n\n" % json.dumps({"error": "cannot parse: a diagnosis of gout"}).encode()


@pytest.mark.parametrize(
    "respond",
    [
        fixed(STRANGER + QUOTED, kind=SSE),
        fixed(STRANGER, 500, SSE),
        fixed(STRANGER[6:-4], 500),
        fixed(STRANGER[6:-4]),
    ],
)
async def test_an_error_does_not_quote_the_reply(respond):
    reply = await send(answering(respond))
    assert reply.error
    assert "diagnosis" not in reply.error


@pytest.mark.parametrize("stream", [True, False])
async def test_only_a_stream_gives_up_its_connection(stream):
    seen = []
    await send(answering(None, lambda request: seen.append(request.keep_alive)), stream=stream)
    assert seen == [not stream]
