"""The routes that generate nothing, and stored responses."""

import json

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.stamp.rewriter import rewrite_stored
from kvfence.wire.messages import Route
from tests.clients.mock import MODEL

SMALL = "verify_salt = false\nmax_input_tokens = 500"
SCORING = f'{SMALL}\nunproven_routes = ["score", "rerank"]'
RESPONSES = "/v1/responses"
LONG = "word " * 1000
MESSAGES = [{"role": "user", "content": LONG}]
PAIRS = [
    ("/v1/score", "query", "items"),
    ("/score", "text_1", "text_2"),
    ("/v1/rerank", "query", "documents"),
]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/messages/count_tokens", {"messages": MESSAGES, "system": "s"}),
        ("/tokenize", {"prompt": LONG}),
        ("/v1/tokenize", {"messages": MESSAGES}),
        ("/v1/detokenize", {"tokens": [1] * 30_000}),
    ],
)
async def test_counting_needs_a_key_and_a_model_but_no_room(gateway, path, fields):
    body = {"model": MODEL, **fields}
    async with gateway(SMALL) as g:
        assert (await g.ask(path, body))[0] == 200
        assert body.items() <= g.mock.sent(path).items()
        assert (await g.ask(path, body, tenant="nobody"))[0] == 401
        assert (await g.ask(path, body, "PUT"))[0] == 405
        assert (await g.ask(path, body | {"model": "other"}))[0] == 404
        status, reply = await g.ask(path, body | {"chat_template": "x"})
        assert (status, "type" in reply) == (400, "messages" in path)


async def test_counting_keeps_to_a_tenants_models_and_to_the_media_hosts(gateway):
    async with gateway(tenant='models = ["another"]') as g:
        image = {"type": "image_url", "image_url": {"url": f"{g.upstream}/a.png"}}
        body = {"model": MODEL, "messages": [{"role": "user", "content": [image]}]}
        assert (await g.ask("/tokenize", body))[0] == 404
        _, reply = await g.ask("/tokenize", body, tenant="globex")
        assert reply["error"]["code"] == "media_url_refused"


@pytest.mark.parametrize(("path", "query", "documents"), PAIRS)
async def test_scoring_is_closed_until_allowed_and_then_salted(gateway, path, query, documents):
    body = {"model": MODEL, query: "q", documents: ["a", "b"]}
    async with gateway(SMALL) as g:
        status, reply = await g.ask(path, body)
        assert (status, reply["error"]["code"]) == (403, "route_closed")
        assert path not in [each.path for each in g.mock.seen]
    async with gateway(SCORING) as g:
        for tenant in ("acme", "globex"):
            assert await g.ask(path, body, tenant=tenant) == (200, {"served": path})
        sent = [each for each in g.mock.seen if each.path == path]
    salts = [each.body["cache_salt"] for each in sent]
    assert salts == [each.headers["x-request-id-kvfence"] for each in sent]
    assert len(set(salts)) == 2


@pytest.mark.parametrize(("path", "query", "documents"), PAIRS)
async def test_a_query_and_a_document_must_fit_together(gateway, path, query, documents):
    async with gateway(SCORING) as g:
        for words, status in ((150, 200), (250, 400)):
            text = "word " * words
            body = {"model": MODEL, query: text, documents: ["a", text, text]}
            assert (await g.ask(path, body))[0] == status


async def respond(g, **fields):
    status, reply = await g.ask(RESPONSES, {"model": MODEL, "input": "hi", **fields})
    if status != 200:
        return reply["error"]["code"]
    [name] = (
        {e["response"]["id"] for e in reply if "response" in e}
        if fields.get("stream")
        else [reply["id"]]
    )
    return name


@pytest.mark.parametrize(("method", "tail"), [("GET", ""), ("DELETE", ""), ("POST", "/cancel")])
async def test_only_its_owner_reaches_a_stored_response(gateway, method, tail):
    async with gateway() as g:
        own = await respond(g, stream=True)
        [raw] = g.mock.stored
        for name, tenant in ((own, "globex"), (raw, "acme"), (own[:-1], "acme")):
            status, reply = await g.ask(f"{RESPONSES}/{name}{tail}", None, method, tenant)
            assert (status, reply["error"]["code"]) == (404, "response_not_found")
        assert not [each for each in g.mock.seen if each.path.startswith(f"{RESPONSES}/")]
        status, reply = await g.ask(f"{RESPONSES}/{own}{tail}", None, method)
        assert (status, reply["id"]) == (200, own)
        assert (method, f"{RESPONSES}/{raw}{tail}") in [(e.method, e.path) for e in g.mock.seen]


async def test_a_stored_reply_with_another_id_is_withheld(gateway):
    async with gateway() as g:
        own = await respond(g)
        [stored] = g.mock.stored.values()
        stored["id"] = "resp_of_another"
        assert (await g.ask(f"{RESPONSES}/{own}", None, "GET"))[0] == 502


@pytest.mark.parametrize("first", [{}, {"max_output_tokens": 450}])
@pytest.mark.parametrize("source", ["memory", "upstream"])
@pytest.mark.parametrize(("usage", "fits"), [(20, True), (499, False)])
async def test_a_streams_follow_up_is_admitted_by_its_true_size(
    gateway, first, source, usage, fits
):
    async with gateway(SMALL) as g:
        g.mock.usage = usage
        previous = await respond(g, stream=True, **first)
        (g.mock.stored if source == "memory" else g.backend.response_sizes).clear()
        outcome = await respond(g, previous_response_id=previous, input="word " * 50)
    assert outcome.startswith("resp_" if fits else "context_length_exceeded")


async def test_a_follow_up_whose_size_nobody_knows_is_refused(gateway):
    async with gateway(SMALL) as g:
        previous = await respond(g, stream=True)
        g.mock.stored.clear()
        g.backend.response_sizes.clear()
        assert await respond(g, previous_response_id=previous) == "length_unknown"


def test_a_marker_is_neither_shown_nor_truncated():
    fields = {"input": "hi", "instructions": "Be brief.", "truncation": "auto"}
    parsed = stamp.parse(Route.RESPONSES, json.dumps(fields).encode())
    sent = json.loads(stamp.bind(parsed, stamp.Binding("salt", ("key",), marker=True)).body)
    assert "truncation" not in sent
    assert sent["instructions"] != "Be brief."
    stored = json.dumps({"id": "r", "instructions": sent["instructions"]}).encode()
    shown = rewrite_stored(stored, "r", "sealed", ("key",), "east", marked=True)
    assert json.loads(shown) == {"id": "sealed", "instructions": "Be brief."}
