"""What the gateway keeps for each tenant: its models, rate, usage, request ids and response ids."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from kvfence.gateway.access_log import field_name
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.ids import seal, unseal
from kvfence.gateway.tracing import trace_headers
from kvfence.gateway.usage import UsageTotals, metered
from kvfence.sim.api.base import MODEL_NAME
from kvfence.wire.messages import Route
from tests.gateway.rig import CHAT, COMPLETIONS, KEYS
from tests.gateway.test_pipeline import PLAIN, PROMPT, gateway  # noqa: F401
from tests.gateway.test_tenants import jwks

# ruff: noqa: F811
PARENT = f"00-{'a1' * 16}-{'b2' * 8}-01"


@pytest.mark.parametrize(("models", "status"), [([MODEL_NAME], 200), (["other"], 404), ([], 404)])
async def test_a_tenant_has_only_its_models(gateway, models, status):
    async with gateway(PLAIN, tenant=f"models = {json.dumps(models)}") as g:
        assert [(await g.ask(**how))[0] for how in ({}, {"model": None})] == [status, status]
        assert (await g.ask(tenant="globex"))[0] == 200
        key = {"x-api-key": KEYS["acme"]}
        assert (MODEL_NAME in (await g.get(f"{g.url}/v1/models", headers=key))[1]) is (
            status == 200
        )
        assert (await g.get(f"{g.url}/v1/models/{MODEL_NAME}", headers=key))[0] == status


async def test_a_rate_limit_is_the_tenants_own_and_outlives_a_reload(gateway):
    async with gateway(PLAIN, tenant="requests_per_minute = 2") as g:
        replies = await asyncio.gather(*(g.ask() for _ in range(3)))
        assert sorted(status for status, _ in replies) == [200, 200, 429]
        await g.reload(str)
        async with g.post() as reply:
            assert reply.status == 429
            assert 15 < int(reply.headers["retry-after"]) <= 30
        assert (await g.ask(tenant="globex"))[0] == 200


@pytest.mark.parametrize("rate", [1, 7, 600])
def test_retry_after_is_neither_early_nor_late(rate):
    quotas = Quotas()
    for _ in range(rate):
        quotas.count_request("acme", rate, 100)
    with pytest.raises(Refusal) as caught:
        quotas.count_request("acme", rate, 100.05)
    then = 100.05 + caught.value.retry_seconds
    with pytest.raises(Refusal):
        quotas.count_request("acme", rate, then - 0.01)
    quotas.count_request("acme", rate, then)


async def test_keys_that_cannot_be_read_show_as_stale(gateway, tmp_path):
    keys = tmp_path / "jwks"
    keys.write_text(jwks("ES256"))
    async with gateway(PLAIN, head='jwt = {issuer="i", audience="a", jwks_file="jwks"}') as g:

        async def after_reading(text):
            keys.write_text(text)
            await g.worker.pipeline.snapshot.tenants._verifier.refresh()
            _, metrics = await g.get(f"{g.metrics_url}/metrics")
            return [float(value) for value in re.findall(r"(?m)^\w+_jwks_\w+ (.+)", metrics)]

        await asyncio.sleep(0.3)
        age, stale = await after_reading("<html>")
        assert (age >= 0.25, stale) == (True, 1)
        before = g.worker.pipeline.snapshot.tenants._verifier.read_at
        assert (await after_reading(jwks("ES256")))[1] == 0
        assert g.worker.pipeline.snapshot.tenants._verifier.read_at > before


async def test_a_request_can_be_followed_through_the_log_and_a_trace(gateway):
    async with gateway(PLAIN) as g:
        sent, ids = {"traceparent": PARENT, "tracestate": "a=1, b=2"}, []
        for how in {"headers": sent, "stream": True}, {"bootstrap_host": "x"}, {"tenant": "wrong"}:
            async with g.post(**how) as reply:
                await reply.read()
                ids.append(reply.headers["x-request-id"])
        entries = await g.log("request", 3)
        assert ([entry["request_id"] for entry in entries], len(set(ids))) == (ids, 3)
        assert (entries[0]["trace_id"], entries[1]["field"]) == ("a1" * 16, "bootstrap_host")
        ((headers, _),) = g.seen[0]
        assert (headers["traceparent"], headers["tracestate"]) == (PARENT, "a=1,b=2")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
@pytest.mark.parametrize("status", [400, 500, 503])
async def test_an_upstreams_own_fault_is_not_described(gateway, path, status):
    @web.middleware
    async def failing(request, handler):
        if request.path != path:
            return await handler(request)
        return web.Response(status=status, text="prefill-3 died", headers={"retry-after": "7"})

    async with gateway(PLAIN, middlewares=[failing]) as g, g.post(path) as reply:
        assert (reply.status, reply.headers["retry-after"]) == (status, "7")
        assert ("prefill-3" in await reply.text()) is (status == 400)
        if status != 400:
            assert ("type" in await reply.json()) is (path != CHAT)


def test_a_bad_trace_context_is_left_out():
    zeros = PARENT.replace("a1", "00"), PARENT.replace("b2", "00")
    for bad in "", PARENT.upper(), f"{PARENT}-x", f"{PARENT},{PARENT}", f"ff{PARENT[2:]}", *zeros:
        assert trace_headers({"traceparent": bad, "tracestate": "a=1"}) == []
    for bad in "A=1", "a", "a=1,a=2", "a=é", "a=1=2", ",".join(f"k{n}=1" for n in range(33)):
        headers = {"traceparent": f"01{PARENT[2:]}-more", "tracestate": bad}
        assert trace_headers(headers) == [("traceparent", PARENT)]


def test_only_what_is_like_a_fields_name_is_logged():
    assert field_name("messages[0].content[12].image_url") == "messages[0].content[12].image_url"
    for text in KEYS["acme"], "my private prompt", "a\nb", "a" * 64, "0123abcd" * 4:
        assert field_name(f"tools[1].{text}") == "tools[1].?"


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
async def test_usage_is_the_same_streamed_or_not(gateway, path):
    async with gateway(PLAIN, head="usage = true") as g:
        for stream in False, False, True:
            async with g.post(path, prompt=PROMPT, stream=stream) as reply:
                text = await reply.text()
        assert '"prompt_tokens"' not in text
        cold, warm, streamed = (entry["usage"] for entry in await g.log("request", 3))
        assert warm == streamed == cold | {"cached_tokens": warm["cached_tokens"]}
        assert cold["cached_tokens"] == 0 < warm["cached_tokens"] <= warm["prompt_tokens"]
        _, metrics = await g.get(f"{g.metrics_url}/metrics")
        (total,) = re.findall(r'tokens_total\{kind="completion",tenant="acme"\} (\d+)', metrics)
        assert int(total) == 3 * cold["completion_tokens"] > 0


async def test_usage_is_off_unless_set(gateway):
    async with gateway(PLAIN) as g:
        async with g.post(stream=True) as reply:
            await reply.read()
        assert "stream_options" not in g.seen[0][0][1]
        assert "usage" not in (await g.log("request"))[0]
        assert "acme" not in (await g.get(f"{g.metrics_url}/metrics"))[1]


@pytest.mark.parametrize("asked", [True, False])
def test_usage_is_read_across_chunks_and_kept_for_a_caller_who_asked(asked):
    entry = {}
    body = json.dumps({"stream": True, "stream_options": {"include_usage": asked}}).encode()
    body, meter = metered(Route.CHAT, body, None, entry)
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":2}}\n'
    stream = b'data: {"choices":[{}],"usage":null}\n\n%b\ndata: [DONE]' % usage
    passed = b"".join(meter.feed(bytes([byte])) for byte in stream) + meter.end()
    assert passed == (stream if asked else stream.replace(usage, b""))
    assert json.loads(body)["stream_options"] == {"include_usage": True}
    assert entry["usage"] == {"prompt_tokens": 5, "cached_tokens": 0, "completion_tokens": 2}


def test_usage_labels_are_bounded():
    totals = UsageTotals()
    for tenant in "abcda":
        totals.add({"tenant": tenant, "decision": "forwarded_cancelled"}, most=2)
    assert totals.requests == {("a", "unmetered"): 2, ("b", "unmetered"): 1, ("", "unmetered"): 2}


def test_replicas_a_step_apart_in_a_rotation_accept_each_others_ids():
    old, both, new = ("old",), ("new", "old"), ("new",)
    for signer, reader in (old, both), (both, old), (both, new), (new, both), (both, both):
        assert unseal(seal("resp_1", signer, "east", 7), reader, "east") == ("resp_1", 7)
    twice = seal("resp_1", both, "east", 7)
    cut = twice[:-32].replace("kv2", "kv1")
    for sealed, reader in (seal("resp_1", old, "east", 7), new), (twice, ("x", "y")), (cut, both):
        with pytest.raises(Refusal):
            unseal(sealed, reader, "east")


async def test_a_response_stored_in_a_rotation_opens_before_and_after_it(gateway, tmp_path):
    (tmp_path / "new").write_text("the next secret, of some length")
    old, new = 'secret_env = "KVFENCE_SECRET"', 'secret_file = "new"'
    # Like the engines, this simulator gives a stored response to anyone who has its id.
    async with gateway(({"faults": {"shared-responses"}}, PLAIN[1])) as g:
        text = (tmp_path / "kvfence.toml").read_text()
        await g.reload(lambda _: text.replace(old, f"{new}\nprevious_{old}"))
        _, first = await g.ask("/v1/responses")
        for secret in old, new:
            await g.reload(lambda _, secret=secret: text.replace(old, secret))
            for tenant, status in ("acme", 200), ("globex", 404):
                reply = await g.ask("/v1/responses", tenant, previous_response_id=first["id"])
                assert reply[0] == status
