"""Dense bodies and long texts take their own paths, and leave as any other body would."""

import asyncio
import json
import pickle

import pytest
from aiohttp import web

from benchmarks.stamp_cost import DENSE
from kvfence.gateway import stamp
from kvfence.gateway.admission import sizes
from kvfence.gateway.admission.prompts import prompts_of
from kvfence.gateway.fair_queue import FairQueue
from kvfence.gateway.parser_process import ParserProcess
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp import dense
from kvfence.wire.messages import Route
from tests.gateway.rig import CHAT, SECRET, UNPROVEN, gateway
from tests.gateway.sockets import until

BINDING = stamp.Binding("aa", ("ka",))
LONG = 'Le dépôt, "仓库" 😀\n' * 4000
PLAIN = ({}, f"{UNPROVEN}\nmax_input_tokens = 505")


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)


@pytest.fixture
async def parser():
    process = ParserProcess()
    yield process
    process.close()


def test_text_is_not_dense():
    for text in ("A sentence, with a comma: no more. " * 30_000, LONG, "QUJD0123" * 100_000):
        assert not dense.is_dense(json.dumps({"prompt": text}).encode())


@pytest.mark.parametrize("shape", DENSE)
def test_a_dense_body_comes_back_small_and_leaves_the_same(shape):
    route, build = DENSE[shape]
    body = build(200_000)
    assert dense.is_dense(body)
    packed = pickle.loads(pickle.dumps(dense.pack(stamp.parse(route, body, drop_unknown=True))))
    whole = stamp.parse(route, body, drop_unknown=True)
    assert stamp.bind(packed, BINDING).body == stamp.bind(whole, BINDING).body
    assert len(repr(packed.fields)) < 1000 + 100 * packed.objects


async def test_the_process_keeps_every_guarantee_and_outlives_a_crash(parser):
    swarm = b'{"prompt":"x","stop":[%b{"a":1,"\\u0061":%%b}]}' % (b"[]," * 40_000)
    parsed = await parser.parse("acme", Route.COMPLETIONS, swarm % b"2")
    assert b',{"a":2}]' in stamp.bind(parsed, BINDING).body
    parser._process.kill()
    parser._process.wait()
    for bad, code in ((b'"\xff"', "invalid_json"), (b"[" * 70 + b"]" * 70, "too_deep")):
        with pytest.raises(Refusal) as caught:
            await parser.parse("acme", Route.COMPLETIONS, swarm % bad)
        assert caught.value.code == code
    route, build = DENSE["nested arrays"]
    with pytest.raises(Refusal, match="opening brackets"):
        await parser.parse("acme", route, build(4_000_000))
    route, build = DENSE["tiny messages"]
    with pytest.raises(Refusal, match="messages, parts and tools"):
        await parser.parse("acme", route, build(1_500_000))


async def test_a_dense_body_is_packed_by_its_own_routes_table(parser):
    fields = {"query": "q", "items": [[1] * 100] * 300, "temperature": [[]] * 30_000}
    parsed = await parser.parse("acme", Route.CHAT, json.dumps(fields).encode(), table="score")
    assert parsed.fields["items"] == fields["items"]
    assert not isinstance(parsed.fields["temperature"], list)
    assert parsed.objects > 300


async def test_encoded_token_ids_and_schemas_still_count(tmp_path):
    async with gateway(tmp_path, PLAIN) as rig:
        assert (await rig.ask(prompt=[[1] * 100] * 300 + [[1] * 506]))[0] == 400
        tool = {"function": {"name": "f", "parameters": {"enum": ["a b"] * 30_000}}}
        _, reply = await rig.ask(CHAT, tools=[tool])
        assert reply["error"]["code"] == "context_length_exceeded"
        assert rig.seen == [[]]
        await rig.ask(prompt=[1, 2], bad_words=[[]] * 30_000)
        assert rig.seen[0][0][1]["bad_words"] == [[]] * 30_000


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("marker", [False, True])
def test_long_texts_leave_the_same_and_are_never_undersized(escaped, marker):
    messages = [
        {"role": "system", "content": LONG},
        {"role": "tool", "content": LONG + "tool"},
        {"role": "user", "content": [{"type": "text", "text": LONG + "part"}], "text": LONG},
    ]
    body = json.dumps({"messages": messages}, ensure_ascii=escaped).encode()
    binding = stamp.Binding("aa", (), marker=marker)
    kept, whole = (
        stamp.bind(stamp.parse(Route.CHAT, body, drop_unknown=True, keep_texts=keep), binding)
        for keep in (True, False)
    )
    assert len(repr(kept.fields)) < 1000
    assert json.loads(kept.body) == kept.decoded().fields == whole.fields
    loose, exact = (sizes.of_prompt(*prompts_of(Route.CHAT, b.fields), 0) for b in (kept, whole))
    assert loose + sizes.of_kept(kept.texts) >= exact


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\xed\xa0\x80", b"\xe4\xbb", rb"\ud800a", rb"\ud800\u0041", rb"\udc00", b"\n"]
)
def test_a_long_text_is_checked_like_any_other(bad):
    body = json.dumps({"prompt": LONG + "@"}, ensure_ascii=False).encode().replace(b"@", bad)
    with pytest.raises(Refusal, match="not valid JSON"):
        stamp.parse(Route.COMPLETIONS, body, keep_texts=True)


@pytest.mark.parametrize("role", ["user", "assistant", "system", "tool"])
def test_the_quick_size_of_plain_turns_is_the_usual_one(role):
    fields = {"messages": [{"role": role, "content": text} for text in ("hi", "dépôt")]}
    usual = None if role == "tool" else sizes.of_prompt(*prompts_of(Route.CHAT, fields), 0)
    assert sizes.of_plain_turns(fields["messages"]) == usual


async def test_a_long_text_counts_towards_the_limit(tmp_path):
    async with gateway(tmp_path, ({}, f"{UNPROVEN}\nmax_input_tokens = 4000")) as rig:
        _, reply = await rig.ask(CHAT, prompt=LONG)
        assert (reply["error"]["code"], rig.seen) == ("context_length_exceeded", [[]])


async def test_tenants_take_turns():
    queue, order = FairQueue(1, 1), []

    async def work(tenant):
        async with queue.turn(tenant):
            order.append(tenant)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(work(tenant)) for tenant in "aaaaaxbb"]
    await asyncio.sleep(0)
    tasks[5].cancel()
    await asyncio.wait(tasks)
    assert "".join(order) == "ababaaa"


async def test_counts_spare_other_tenants_and_end_when_the_client_leaves(tmp_path):
    stalled, release = [], asyncio.Event()

    @web.middleware
    async def stall(request, handler):
        if "tokenize" in request.path and "stall" in await request.text():
            stalled.append(request)
            await release.wait()
        return await handler(request)

    async with gateway(tmp_path, PLAIN, middlewares=[stall]) as rig:
        waiting = [asyncio.create_task(rig.ask(prompt="stall " * 100)) for _ in range(20)]
        await until(lambda: len(stalled) == 7 and rig.worker.pipeline.quotas.active["acme"] == 20)
        assert (await rig.ask(tenant="globex", prompt="quick " * 100))[0] == 200
        for task in waiting:
            task.cancel()
        decisions = [entry["decision"] for entry in await rig.log("request", 21)]
        release.set()
        assert (decisions.count("client_left"), len(rig.seen[0])) == (20, 1)
