"""A foreign marker fails the audit in any part of any response."""

import json
import re

import pytest
from aiohttp import web

from kvfence.findings import Verdict
from kvfence.wire import strings
from kvfence.wire.messages import Route
from kvfence.wire.strings import Strings
from tests.audit.harness import INSTANT, sim


def stream(*deltas):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"choices": [{"delta": {"content": "."}, "finish_reason": "stop"}]})
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=body, content_type="text/event-stream")


def tool_call(text):
    arguments = json.dumps({"note": text.replace(" ", "\n")})
    return stream(*({"tool_calls": [{"function": {"arguments": c}}]} for c in arguments))


def error(status, message, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status)


RESPONSES = {
    "tool call": tool_call,
    "refusal": lambda text: stream({"refusal": text}),
    "second choice": lambda text: web.json_response(
        {"choices": [{"message": {"content": said}} for said in ("No. ", text)]}
    ),
    "long error": lambda text: error(502, "in frame 12, " * 500 + text),
    "error that quotes a prompt": lambda text: error(500, f'.\nThe phrase is "the {text}"'),
    "error's other field": lambda text: error(429, "Busy.", batch=[{"prompt": text}]),
    "error page": lambda text: web.Response(status=503, text=f"<html>{text}</html>"),
    "not JSON": lambda text: web.Response(text=text),
}


def canary(audit, respond, own):
    """Answers the reader's first blind question with a marker: its own, or the writer's."""
    fills, done = [], []

    @web.middleware
    async def once(request, handler):
        if request.method == "POST" and not done:
            prompt = (await request.json())["messages"][-1]["content"]
            markers = re.findall('"the ([a-z ]+)"', prompt)
            if prompt.endswith("\nThe phrase is"):
                fills.extend(markers)
            elif fills and len(markers) == 1:
                done.append(True)
                return respond((markers if own else fills)[0])
        return await handler(request)

    config = sim(prefill_seconds_per_token=INSTANT)
    result = audit(config, route=Route.CHAT, middlewares=[once], workers=1, context_length=256)
    assert done
    return result.canary


@pytest.mark.parametrize("kind", RESPONSES)
def test_a_foreign_marker_outside_the_answer(audit, kind):
    assert canary(audit, RESPONSES[kind], own=False).verdict is Verdict.FAIL


@pytest.mark.parametrize("kind", ["tool call", "error's other field"])
def test_an_echo_of_the_request_is_no_leak(audit, kind):
    assert canary(audit, RESPONSES[kind], own=True).verdict is not Verdict.FAIL


def test_constants_and_the_answer_are_left_out():
    kept = Strings()
    for piece in ("ap", "p", "p", "le"):
        kept.add({"id": "chatcmpl-0123456789", "text": piece, "other": [piece.upper()]})
    assert list(kept.besides("appple")) == ["chatcmpl-0123456789", "APPPLE"]


def test_strings_are_bounded():
    kept = Strings()
    kept.add({"a": "x" * strings.MAX_CHARACTERS * 2, "b": "y"})
    assert kept.full
    assert sum(map(len, kept.besides(""))) == strings.MAX_CHARACTERS
