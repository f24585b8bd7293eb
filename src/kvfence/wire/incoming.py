"""Reads a response into a `Reply`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp

from kvfence.wire import refusals, retries, usage
from kvfence.wire.body import StreamCutError, decode, is_markup, read_body, read_events
from kvfence.wire.dialects import DIALECTS, MalformedReplyError, count, dig
from kvfence.wire.messages import Ending, Reply, Request

MAX_TEXT_CHARACTERS = 2**19  # searching a text takes some fifty times its size
_MAX_ERROR_CHARACTERS = 4096


class ErrorInReply(Exception):
    """An error that came with HTTP 200, as it must once a stream has begun."""

    def __init__(self, document: dict[str, Any], after_text: bool) -> None:
        super().__init__(refusals.message_in(document)[:_MAX_ERROR_CHARACTERS])
        status = count(dig(document, "error", "code")) or count(document.get("code"))
        status = status or refusals.status_of_type(dig(document, "error", "type"))
        self.ending = refusals.ending_of(status) if status and not after_text else Ending.BROKEN
        self.passing = not status or retries.may_pass(status)


async def read_reply(
    request: Request, reply: Reply, response: aiohttp.ClientResponse, elapsed: Callable[[], float]
) -> None:
    usage.read_headers(response.headers, reply)
    if response.content_type == "text/event-stream":
        await _read_stream(response, request, reply, elapsed)
    else:
        _take(_decode(await read_body(response), reply), DIALECTS[request.route].read, reply)
    if reply.finish_reason in ("abort", "error"):
        raise StreamCutError(f"the reply ended with {reply.finish_reason!r}")


def take_refusal(status: int, body: bytes, reply: Reply) -> None:
    with suppress(MalformedReplyError):
        _decode(body, reply)
    reply.ending = refusals.ending_of(status)
    reply.error = refusals.message_of(body)[:_MAX_ERROR_CHARACTERS]
    if 300 <= status < 400:
        reply.error = "a redirect, which is never followed: give the final URL"
    elif reply.ending is Ending.REFUSED and status != 413 and is_markup(body):
        reply.ending = Ending.BROKEN  # a proxy's page says nothing of what the engine would do


def _decode(body: bytes, reply: Reply) -> object:
    """The document in `body`. Its strings are kept, or the whole body if it is not JSON."""
    try:
        document = decode(body)
    except MalformedReplyError:
        reply.strings.add(body.decode(errors="replace"))
        raise
    reply.strings.add(document)
    return document


def _take(document: object, read: Callable[[dict[str, Any], Reply], None], reply: Reply) -> None:
    if not isinstance(document, dict):
        raise MalformedReplyError("the reply is not a JSON object")
    if document.get("error") or "error" in (document.get("object"), document.get("type")):
        raise ErrorInReply(document, after_text=bool(reply.text))
    if "response" in document and dig(document, "response", "error"):
        raise ErrorInReply(document["response"], after_text=bool(reply.text))
    read(document, reply)
    if len(reply.text) > MAX_TEXT_CHARACTERS:
        reply.text = reply.text[:MAX_TEXT_CHARACTERS]
        raise MalformedReplyError(f"the reply goes on past {MAX_TEXT_CHARACTERS:,} characters")
    if reply.strings.full:
        raise MalformedReplyError("the reply has too much text outside its answer")
    usage.read_document(document, reply)


async def _read_stream(
    response: aiohttp.ClientResponse, request: Request, reply: Reply, elapsed: Callable[[], float]
) -> None:
    try:
        async for data in read_events(response):
            if data == b"[DONE]":
                if reply.text or reply.finish_reason:
                    return
                break
            _take(_decode(data, reply), DIALECTS[request.route].read_event, reply)
            if reply.text and reply.first_token_seconds is None:
                reply.first_token_seconds = elapsed()
            if len(reply.text) > 4096 + 256 * request.max_tokens:
                raise MalformedReplyError("the stream goes on far past max_tokens")
    except (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError):
        # Some servers close after the last event, with no last chunk. The counts come last.
        if not (reply.finish_reason and reply.prompt_tokens):
            raise
    if not reply.finish_reason:
        raise StreamCutError("the stream stopped before its end")
