import json

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.refusal import Refusal
from kvfence.wire.messages import Route

MINE = stamp.Binding("aa", ("key",), place="east")
USAGE = {"input_tokens": 30, "output_tokens": 4}
WRITTEN = '{"response":{"id":"resp_1"}}\ndata: é'


def parse(**fields):
    return stamp.parse(Route.RESPONSES, json.dumps({"input": "x"} | fields).encode())


def rewrite(reply, size=10**6, tokens=0, **fields):
    rewriter = stamp.bind(parse(**fields), MINE).rewriter(tokens)
    chunks = (reply[start : start + size] for start in range(0, len(reply), size))
    return b"".join(map(rewriter.feed, chunks)) + rewriter.end()


def answer(tokens=0, **reply):
    return json.loads(rewrite(json.dumps({"id": "resp_1"} | reply).encode(), 3, tokens))


def event(kind, newline="\n", **fields):
    return (
        f"event: {kind}{newline}data: {json.dumps({'type': kind} | fields)}{newline * 2}".encode()
    )


def test_a_follow_up_gets_the_upstream_id_place_and_size():
    reply = answer(99, usage=USAGE, output=[{"id": "resp_1", "text": WRITTEN}])
    assert reply["output"] == [{"id": "resp_1", "text": WRITTEN}]
    parsed = parse(previous_response_id=reply["id"])
    bound = stamp.bind(parsed, stamp.Binding("aa", ("newer", "key"), place="east"))
    assert (bound.fields["previous_response_id"], bound.history_tokens) == ("resp_1", 34)
    echo = b'{"id":"resp_2","previous_response_id":"resp_1"}'
    second = json.loads(rewrite(echo, previous_response_id=reply["id"]))
    assert second["previous_response_id"] == reply["id"]


def test_history_is_bounded_unknown_or_absent():
    for tokens, history in ((99, 99), (0, None)):
        parsed = parse(previous_response_id=answer(tokens, usage=None)["id"])
        assert stamp.bind(parsed, MINE).history_tokens == history
    assert stamp.bind(parse(), MINE).history_tokens == 0
    assert stamp.bind(stamp.parse(Route.COMPLETIONS, b'{"prompt":""}'), MINE).rewriter(1) is None


def test_only_the_owners_own_id_is_found():
    sealed = answer()["id"]
    changed = [f"{sealed[:i]}{int(c != '1')}{sealed[i + 1 :]}" for i, c in enumerate(sealed)]
    cases = [(text, MINE) for text in (*changed, "resp_1", "", sealed + "\n", sealed + "é")]
    cases += [(sealed, stamp.Binding("aa", ("other",), place="east"))]
    cases += [(sealed, stamp.Binding("aa", ("key",), place="west"))]
    for text, binding in cases:
        with pytest.raises(Refusal) as caught:
            stamp.bind(parse(previous_response_id=text), binding)
        assert caught.value.status == 404


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_stream_has_one_id_however_it_is_cut(newline):
    delta = event("response.output_text.delta", newline, delta=WRITTEN, item_id="response")
    stream = (
        event("response.created", newline, response={"id": "resp_1"})
        + delta
        + event("response.output_text.done", newline, response_id="resp_1")
        + event("response.completed", newline, response={"id": "resp_1", "usage": USAGE})
    )
    [result] = {rewrite(stream, size, 99) for size in range(1, len(stream) + 1)}
    assert delta in result
    assert result.count(answer(99)["id"].encode()) == 3
    assert result.count(newline.encode()) == stream.count(newline.encode())


@pytest.mark.parametrize(
    "reply", [b'{"error": {}}', b"<html>\n", b'{"id": "\xff', b'data: {"response": 1}\n', b""]
)
def test_what_is_not_a_response_passes_unchanged(reply):
    assert rewrite(reply, 2) == reply


def test_an_endless_line_is_not_held(monkeypatch):
    monkeypatch.setattr("kvfence.gateway.stamp.rewriter.MAX_HELD", 10)
    with pytest.raises(Refusal, match="too large"):
        rewrite(b"data: " * 3, 2)


def choice(**fields):
    return b"data: %b\n\n" % json.dumps({"choices": [{"finish_reason": None} | fields]}).encode()


LOOKALIKE = {"type": "response.output_text.delta", "x": "event: response.completed\n"}


@pytest.mark.parametrize(
    ("route", "opener", "token"),
    [
        (Route.COMPLETIONS, choice(text=""), choice(text="\n")),
        (
            Route.CHAT,
            choice(delta={"role": "assistant", "content": ""}),
            choice(delta={"content": "a"}),
        ),
        (
            Route.CHAT,
            choice(delta={"tool_calls": []}),
            choice(delta={"tool_calls": [{"index": 0}]}),
        ),
        (Route.CHAT, choice(delta={"reasoning": None}), choice(delta={"reasoning": "a"})),
        (Route.CHAT, b": ping\n\n", choice(finish_reason="stop")),
        (Route.RESPONSES, event("response.created", metadata=LOOKALIKE), event(LOOKALIKE["type"])),
        (Route.MESSAGES, event("message_start") + event("ping"), event("content_block_delta")),
    ],
)
def test_has_token(route, opener, token):
    shows = stamp.has_token(route)
    assert shows(token)
    assert shows(opener + token)
    assert not any(shows(opener[:cut]) or shows(opener[cut:]) for cut in range(len(opener)))
