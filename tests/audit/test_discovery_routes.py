"""Which routes discovery finds, and what it learns of each, on mocks of real servers."""

import pytest

from kvfence.wire.messages import Route
from tests.wire.helpers import fixed
from tests.wire.mock import REPLIES, discovered, events, serving

EMBED, CHAT, RESPONSES = Route.EMBEDDINGS, Route.CHAT, Route.RESPONSES


def refusal(message, status=400):
    return fixed({"error": {"message": message}}, status)


async def discover(routes_given=(), owner=None, context=512, **settings):
    """Every route answers, unless it is given another handler."""
    handlers = {route: fixed(REPLIES[route]) for route in Route} | dict(routes_given)
    table = {route.path: handler for route, handler in handlers.items()}
    table["/v1/models"] = fixed(
        {"data": [{"id": "m", "owned_by": owner, "max_model_len": context}]}
    )
    async with serving(table) as (url, seen), discovered(url, **settings) as found:
        found.posts = [request for request in seen if request.body]
        return found


@pytest.mark.parametrize(
    ("owner", "given", "name", "prefix"),
    [
        ("vllm", None, "vllm", 128),
        ("llamacpp", None, "llama.cpp", 1),
        ("openai", None, "generic", 0),
        (["vllm"], None, "generic", 0),
        ("vllm", "openai", "openai", 1024),
    ],
)
async def test_the_provider_is_recognised_unless_given(owner, given, name, prefix):
    found = await discover(owner=owner, provider=given)
    assert (found.model.provider, found.profiles[CHAT].smallest_prefix) == (name, prefix)
    assert (found.profiles[CHAT].stream, found.profiles[EMBED].stream) == (True, False)


@pytest.mark.parametrize(
    ("route", "respond", "absent"),
    [
        (EMBED, refusal("This model does not appear to be an embedding model by default."), True),
        (EMBED, refusal("The model does not support Embeddings API"), True),
        (EMBED, refusal("This server does not support embeddings.", 501), True),
        (EMBED, refusal("Pooling type 'none' is not OAI compatible."), True),
        (CHAT, refusal("the current context does not logits computation. skipping", 500), True),
        (CHAT, refusal('"m" does not support chat'), True),
        (RESPONSES, fixed(b"Responses endpoint not implemented", 501), True),
        (EMBED, refusal("out of memory", 500), False),
        (RESPONSES, refusal("this model does not support images"), False),
        (RESPONSES, refusal("max_output_tokens is never right"), False),
        (Route.MESSAGES, refusal("who?", 401), False),
    ],
)
async def test_only_a_route_that_is_plainly_not_offered_is_absent(route, respond, absent):
    found = await discover({route: respond})
    assert set(Route) - found.profiles.keys() == {route}
    assert found.history.unserved[route].absent is absent


async def test_a_route_that_the_provider_lacks_is_sent_nothing_unless_named():
    found = await discover(provider="openai")
    assert found.history.unserved[Route.MESSAGES].absent
    assert Route.MESSAGES.path not in {request.path for request in found.posts}
    assert (await discover(provider="openai", routes=(Route.MESSAGES,))).profiles


async def test_sglang_is_not_asked_to_generate_with_an_embedding_model():
    found = await discover(owner="sglang", context=None)
    assert [request.body for request in found.posts] == [{"model": "m", "input": "Hello."}]
    assert [unserved.absent for unserved in found.history.unserved.values()] == [True] * 4
    found = await discover({EMBED: fixed({}, 404)}, owner="sglang")
    assert list(found.profiles) == [route for route in Route if route.generates]


@pytest.mark.parametrize("least", [1, 3, 16])
@pytest.mark.parametrize(
    "objection",
    [
        refusal("Invalid 'max_output_tokens': integer below minimum value."),
        events({"type": "error", "message": "max_new_tokens must be at least 0, got -1."}),
    ],
)
async def test_the_least_reply_is_negotiated(least, objection):
    async def respond(request):
        enough = (await request.json())["max_output_tokens"] >= least
        return await (fixed(REPLIES[RESPONSES]) if enough else objection)(request)

    found = await discover({RESPONSES: respond}, owner="vllm")
    assert found.profiles[RESPONSES].least_reply_tokens == least
    assert found.profiles[CHAT].least_reply_tokens == 1


async def test_the_context_is_asked_of_a_generating_route_in_its_own_dialect():
    found = await discover(context=None, routes=(EMBED, Route.MESSAGES))
    last = found.posts[-1]
    assert (last.path, "stop_sequences" in last.body) == (Route.MESSAGES.path, True)
    assert "stop" not in last.body
