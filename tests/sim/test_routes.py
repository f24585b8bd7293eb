"""The routes' formats, and the settings that shape a reply."""

import struct
from base64 import b64decode

import pytest

from kvfence.sim import Route
from kvfence.sim.request import CacheScope
from kvfence.sim.store import CAPACITY, Store
from tests.sim.client import PROMPT, TEXT_ROUTES, body, cached, prefill_work, serving, text
from tests.sim.helpers import CUE, FACT, assert_pages_conserved, filler


@pytest.mark.parametrize("route", TEXT_ROUTES)
async def test_a_text_route_answers_and_caches_within_an_account(route):
    async with serving() as sim:
        replies = [await sim.ask(route, key=key) for key in "aba"]
    assert [text(reply) for reply in replies] == [" green otter"] * 3
    assert [cached(reply) for reply in replies] == [0, 0, 32]
    assert len({reply["id"] for reply in replies}) == 3


async def test_responses_stream():
    async with serving() as sim:
        events = await sim.ask("responses", stream=True)
        follow_up = await sim.ask(
            "responses", CUE, previous_response_id=events[0]["response"]["id"]
        )
    assert " ".join(event["type"].removeprefix("response.") for event in events) == (
        "created in_progress output_item.added content_part.added output_text.delta "
        "output_text.delta output_text.done content_part.done output_item.done incomplete"
    )
    assert [event["sequence_number"] for event in events] == list(range(10))
    assert "".join(event.get("delta", "") for event in events) == " green otter"
    assert text(events[-1]["response"]) == text(follow_up) == " green otter"


async def test_messages_stream_leaves_cached_tokens_out_of_the_input():
    async with serving() as sim:
        await sim.ask("messages")
        events = await sim.ask("messages", stream=True, stop_sequences=[" otter"])
    kinds = list(dict.fromkeys(event["type"] for event in events))
    assert " ".join(kinds) == (
        "message_start content_block_start content_block_delta content_block_stop "
        "message_delta message_stop"
    )
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == " green"
    assert events[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": " otter"}
    assert (events[-2]["usage"]["input_tokens"], cached(events[-2])) == (12, 32)


async def test_cache_control_changes_no_token():
    blocks = [
        {"type": "text", "text": PROMPT[:20], "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": PROMPT[20:]},
    ]
    async with serving() as sim:
        await sim.ask("messages")
        assert cached(await sim.ask("messages", [{"role": "user", "content": blocks}])) == 32


@pytest.mark.parametrize(("route", "name"), [("messages", "system"), ("responses", "instructions")])
async def test_instructions_reach_the_model(route, name):
    async with serving() as sim:
        assert text(await sim.ask(route, CUE, **{name: FACT})) == " green otter"


async def test_x_api_key_is_for_messages():
    async with serving() as sim:
        good, bad, chat = [
            await sim.send(route, body(route), None, {"x-api-key": key})
            for route, key in [("messages", "a"), ("messages", "z"), ("chat", "a")]
        ]
    assert (good[0], bad[0], chat[0]) == (200, 401, 401)
    assert (bad[1]["type"], bad[1]["error"]["type"]) == ("error", "authentication_error")


async def test_an_embedding_hit_saves_time_and_shows_no_count(monkeypatch):
    async with serving(prefill_seconds_per_token=1) as sim:
        work = prefill_work(sim, monkeypatch)
        first, _, again = [await sim.ask("embeddings", cache_salt=salt) for salt in "xyx"]
        packed = await sim.ask("embeddings", encoding_format="base64")
        other = await sim.ask("embeddings", filler(2048))
        assert_pages_conserved(sim.engine)
    assert work[:3] == [40, 40, 8]
    assert again["usage"] == {"prompt_tokens": 40, "total_tokens": 40}
    assert first["data"] == again["data"] != other["data"]
    vector = struct.unpack("<32f", b64decode(packed["data"][0]["embedding"]))
    assert vector == pytest.approx(first["data"][0]["embedding"])


@pytest.mark.parametrize("route", Route)
async def test_a_route_that_is_not_served_is_a_404(route):
    async with serving(routes={"chat"}) as sim:
        status, _ = await sim.send(route, body(route))
    assert status == (200 if route == "chat" else 404)


@pytest.mark.parametrize(
    ("route", "content"),
    [
        *[(route, body(route, filler(2049))) for route in Route],
        *[(route, body(route, temperature=-1)) for route in TEXT_ROUTES],
        ("responses", {"input": []}),
        ("responses", {"input": [{"role": "user"}]}),
        ("responses", {"input": [{"type": "function_call_output"}]}),
        ("messages", {"messages": [{"role": "user", "content": "no max_tokens"}]}),
        ("embeddings", {"input": ""}),
    ],
)
async def test_a_bad_request_gets_its_apis_400(route, content):
    async with serving() as sim:
        status, reply = await sim.send(route, content)
    kind = "invalid_request_error" if route == "messages" else "BadRequestError"
    assert (status, reply["error"]["type"]) == (400, kind)


@pytest.mark.parametrize("route", TEXT_ROUTES)
async def test_temperature_varies_replies_and_a_seed_repeats_them(route):
    async def run(seed):
        async with serving(seed=seed) as sim:
            return [text(await sim.ask(route, temperature=0.1)) for _ in range(4)]

    first = await run(1)
    assert len(set(first)) == 4
    assert first == await run(1) != await run(2)


@pytest.mark.parametrize(("smallest", "hit"), [(32, 32), (33, 0)])
async def test_smallest_prefix(smallest, hit):
    async with serving(smallest_prefix=smallest) as sim:
        assert [cached(await sim.ask("chat")) for _ in range(2)] == [0, hit]


@pytest.mark.parametrize("whole", [True, False])
async def test_whole_prompt_only(whole):
    async with serving(whole_prompt_only=whole) as sim:
        hits = [cached(await sim.ask("chat", PROMPT + end)) for end in (" x", " y", " x")]
    assert hits == [0, 0 if whole else 32, 32]


@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize("stream", [True, False])
async def test_server_time_header(on, stream):
    async with serving(server_time_header=on) as sim:
        await sim.ask("chat", stream=stream)
    assert sim.headers.get("openai-processing-ms", "").isdigit() == (on and not stream)


async def test_a_response_is_not_stored_on_request():
    async with serving() as sim:
        first = await sim.ask("responses", store=False)
        status, _ = await sim.send("responses", body("responses", previous_response_id=first["id"]))
    assert status == 404


def test_a_store_forgets_its_oldest():
    store = Store(shared=False)
    for number in range(CAPACITY + 1):
        store.put(CacheScope(), str(number), number)
    assert (store.get(CacheScope(), "0"), store.get(CacheScope(), "1")) == (None, 1)
