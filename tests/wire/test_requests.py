import pytest

from kvfence.errors import InputError
from kvfence.wire.account import Account
from kvfence.wire.client import connect
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Image, Route, Turn
from tests.wire.helpers import ACCOUNT
from tests.wire.mock import exchange

MARK = {"cache_control": {"type": "ephemeral"}}
SPLIT = [{"type": "text", "text": "head", **MARK}, {"type": "text", "text": " tail"}]
CONVERSING = [route for route in Route if route.converses]


async def sent(route, **how):
    return (await exchange(route, **how))[0]


async def test_an_embedding_has_no_cap_and_no_stream():
    request = await sent(Route.EMBEDDINGS, affinity="k")
    assert request.body == {"model": "m", "input": "head tail"}
    assert request.headers["x-session-affinity"] == "k"


@pytest.mark.parametrize(
    ("extras", "store"),
    [({}, False), ({"store": True}, True), ({"previous_response_id": "r"}, True)],
)
async def test_a_response_is_stored_only_when_asked(extras, store):
    body = (await sent(Route.RESPONSES, **extras)).body
    assert (body["store"], body["max_output_tokens"]) == (store, 8)
    assert body.get("previous_response_id") == extras.get("previous_response_id")


@pytest.mark.parametrize("route", CONVERSING)
async def test_a_later_turn_follows_an_exchange(route):
    body = (await sent(route, shape=Turn.LATER_TURN, temperature=1)).body
    turns = body.get("messages") or body["input"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "user"]
    assert (turns[-1]["content"], body["temperature"]) == ("head tail", 1)


@pytest.mark.parametrize("route", CONVERSING)
async def test_a_tool_result_answers_a_declared_call(route):
    request = await sent(route, shape=Turn.TOOL_RESULT)
    *_, call, result = map(str, request.body.get("messages") or request.body["input"])
    assert request.body["tool_choice"] in ("none", {"type": "none"})
    assert all("read_note" in part for part in (call, str(request.body["tools"])))
    assert all("call00001" in part for part in (call, result))
    assert "head tail" in result


@pytest.mark.parametrize(
    ("route", "provider", "through", "content"),
    [
        (Route.MESSAGES, "generic", 4, SPLIT),
        (Route.MESSAGES, "generic", 99, [{"type": "text", "text": "head tail", **MARK}]),
        (Route.MESSAGES, "generic", 0, "head tail"),
        (Route.CHAT, "openrouter", 4, SPLIT),
        (Route.CHAT, "generic", 4, "head tail"),
    ],
)
async def test_caching_is_asked_for_where_it_must_be(route, provider, through, content):
    request = await sent(route, provider=provider, cache_through=through)
    assert request.body["messages"] == [{"role": "user", "content": content}]


async def test_a_tool_result_carries_the_marker_itself():
    request = await sent(Route.MESSAGES, shape=Turn.TOOL_RESULT, cache_through=4)
    result = {"type": "tool_result", "tool_use_id": "call00001", "content": "head", **MARK}
    assert request.body["messages"][-1]["content"] == [result, SPLIT[1]]


@pytest.mark.parametrize(("data", "url"), [("data:,", {"url": "data:,"}), (None, None)])
async def test_an_image_goes_with_its_uuid(data, url):
    image, text = (await sent(Route.CHAT, image=Image("u", data))).body["messages"][0]["content"]
    assert image == {"type": "image_url", "image_url": url, "uuid": "u"}
    assert text["text"] == "head tail"


async def test_raw_members_go_as_given():
    account = Account("A", body={"salt": "own"})
    request = await sent(
        Route.CHAT, account=account, first_member='"salt": 1', last_member=r'"s\u0061lt":2'
    )
    assert request.raw.startswith(b'{"salt": 1,"model"')
    assert request.raw.endswith(rb'"salt":"own","s\u0061lt":2}')


@pytest.mark.parametrize("route", Route)
async def test_none_takes_a_field_out(route):
    account = Account("A", body={"salt": "own", "temperature": None})
    request = await sent(route, account=account, fields={"salt": None})
    assert not {"salt", "temperature", "prompt_cache_key"} & request.body.keys()


async def test_extras_never_outrank_the_account():
    account = Account("A", "key", {"X-Tenant": "own"}, {"prompt_cache_key": "own"})
    headers = {"x-tenant": "other", "AUTHORIZATION": "other", "X-Api-Key": "other", "x-new": "1"}
    request = await sent(Route.CHAT, account=account, headers=headers, affinity="k")
    assert "other" not in request.headers.values()
    assert (request.headers["x-tenant"], request.headers["x-new"]) == ("own", "1")
    assert request.headers["authorization"] == "Bearer key"
    assert request.body["prompt_cache_key"] == "own"


async def test_messages_gets_the_key_both_ways():
    request = await sent(Route.MESSAGES, affinity="k")
    assert request.headers["authorization"] == f"Bearer {request.headers['x-api-key']}"
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert "prompt_cache_key" not in request.body
    assert "x-api-key" not in (await sent(Route.CHAT)).headers


@pytest.mark.parametrize("url", ["https://127.0.0.1:9/b", "http://127.0.0.2:9", "http://127.0.0.1"])
async def test_an_account_cannot_lead_elsewhere(url):
    accounts = [ACCOUNT, Account("B", endpoint=Endpoint.parse(url))]
    with pytest.raises(InputError, match=r"account B: .* same scheme, host and port"):
        async with connect(Endpoint.parse("http://127.0.0.1:9/a"), accounts):
            pass
