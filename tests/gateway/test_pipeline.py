"""The whole gateway, in front of the simulator."""

import asyncio
import json
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import pytest
from aiohttp import web

from kvfence.audit.judge import judge
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import run_audit
from kvfence.findings import ExitStatus
from kvfence.gateway.quotas import Quotas
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.gateway import rig
from tests.gateway.rig import CHAT, COMPLETIONS, KEYS, SECRET, UNPROVEN
from tests.gateway.sockets import until

PLAIN = ({}, f"{UNPROVEN}\nmax_input_tokens = 2000")
TEXT_ROUTES = 'routes = ["completions", "chat"]\nmax_input_tokens = 1500'
PROMPT = "amber " * 200
DEDICATED = {"x-kvfence-class": "dedicated"}


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)
    return partial(rig.gateway, tmp_path)


async def cached(g, path=COMPLETIONS, **how):
    status, reply = await g.ask(path, prompt=PROMPT, **how)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 100


async def audit(url):
    accounts = tuple(Account(name, key) for name, key in KEYS.items())
    probes = ("cross-canary", "length-boundary")
    options = AuditOptions(
        Endpoint.parse(url), accounts, probes=probes, routes=(Route.CHAT,), cache_delay=0.01
    )
    return judge(await run_audit(options)).exit_status


async def test_a_leaking_simulator_stops_leaking(gateway):
    async with gateway(
        ({"faults": {"stale-pages"}, "prefill_pool": 500}, UNPROVEN + "\nmax_input_tokens = 500")
    ) as g:
        assert await audit(g.sims[0].url) is ExitStatus.FAILED
        assert await audit(g.url) is ExitStatus.CLEAN
        assert (await g.ask(prompt=" a" * 500))[0] == 200
        status, reply = await g.ask(prompt=" a" * 501)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        _, listing = await g.get(f"{g.url}/v1/models", headers={"x-api-key": KEYS["acme"]})
        assert json.loads(listing)["data"][0]["max_model_len"] == 500


async def test_a_tenant_hits_only_its_own_cache_whatever_salt_it_chooses(gateway):
    async with gateway(({}, TEXT_ROUTES)) as g:
        assert [await cached(g, tenant=t) for t in ("acme", "globex", "acme")] == [
            False,
            False,
            True,
        ]
        stolen = g.seen[0][-1][1]["cache_salt"]
        assert not await cached(g, tenant="globex", cache_salt=stolen)
        assert not await cached(g, headers={"x-kvfence-class": "no-reuse"})


async def test_a_route_that_drops_the_salt_is_closed_and_a_marker_opens_it(gateway):
    dropping = {"faults": {"salt-dropped"}}
    async with gateway((dropping, TEXT_ROUTES)) as g:
        status, reply = await g.ask(CHAT)
        assert (status, reply["error"]["code"]) == (403, "route_closed")
        assert (await g.ask())[0] == 200
        assert 'route="chat",shape="",state="leaking"' in "".join(
            line
            for line in (await g.get(f"{g.metrics_url}/metrics"))[1].splitlines()
            if line.endswith(" 1.0")
        )
    async with gateway((dropping, f'{TEXT_ROUTES}\nisolation = "marker"')) as g:
        hits = [await cached(g, CHAT, tenant=t) for t in ("acme", "globex", "acme")]
        assert hits == [False, False, True]


async def test_with_no_limit_known_nothing_is_served(gateway):
    @web.middleware
    async def router(request, handler):
        return web.Response(status=404) if "info" in request.path else await handler(request)

    async with gateway(({}, UNPROVEN), middlewares=[router], ready=False) as g:
        await g.log("upstream")
        assert [(await g.get(g.url + path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
        await until(lambda: g.worker.pipeline.snapshot.fleet.backends[0].admission.models)
        status, reply = await g.ask()
        assert (status, reply["error"]["message"]) == (403, "This model is not available.")
        assert "max_input_tokens" in (await g.log("request"))[0]["detail"]
        assert not g.seen[0]


@pytest.mark.parametrize(
    ("how", "status"),
    [
        ({"tenant": "wrong"}, 401),
        ({"path": "/generate"}, 404),
        ({"path": "/v1/completions/"}, 404),
        ({"path": "/metrics"}, 404),
        ({"model": "another"}, 404),
        ({"bootstrap_host": "x"}, 400),
        ({"headers": {"content-encoding": "br"}}, 415),
        ({"headers": DEDICATED}, 403),
        ({"headers": {"x-kvfence-class": "refuse"}}, 403),
        ({"prompt": "x" * 5000}, 413),
    ],
)
async def test_what_is_refused_never_goes_upstream(gateway, how, status):
    async with gateway(PLAIN, head="limits = {body_bytes = 4096}") as g:
        assert (await g.ask(**how))[0] == status
        assert not g.seen[0]
        assert (await g.ask())[0] == 200


async def test_the_upstream_gets_its_own_key_and_nothing_of_the_tenants(gateway, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", "the-upstream-key")
    upstream = {"keys": {"the-upstream-key": "pool"}}, f'{PLAIN[1]}\nkey_env = "UPSTREAM_KEY"'
    async with gateway(upstream) as g:
        sent = {"x-api-key": KEYS["acme"], "x-override-rid": "1", "x-tenant-id": "globex"}
        assert (await g.ask(prompt="a private prompt", headers=sent))[0] == 200
        ((headers, body),) = g.seen[0]
        assert not sent.keys() & {name.lower() for name in headers}
        (entry,) = await g.log("request")
        assert (entry["tenant"], entry["decision"], entry["status"]) == ("acme", "forwarded", 200)
        output = (g.folder / "log").read_text() + (await g.get(f"{g.metrics_url}/metrics"))[1]
        for secret in ("private", body["cache_salt"], "the-upstream-key", KEYS["acme"], SECRET):
            assert secret not in output


async def test_a_dedicated_class_never_falls_back(gateway):
    own = {}, f'{PLAIN[1]}\ndedicated_to = ["acme"]'
    async with gateway(PLAIN, own, tenant='class = "dedicated"') as g:
        assert (await g.ask(headers={"x-kvfence-class": "shared"}))[0] == 200
        assert (await g.ask(tenant="globex"))[0] == 200
        assert (await g.ask(tenant="globex", headers=DEDICATED))[0] == 403
        await g.reload(lambda text: text.replace(g.sims[1].url, g.metrics_url))
        assert (await g.ask())[0] != 200
        assert [len(seen) for seen in g.seen] == [1, 1]


async def test_a_stored_response_is_its_tenants_alone(gateway):
    async with gateway(({"faults": {"shared-responses"}}, PLAIN[1])) as g:
        _, first = await g.ask("/v1/responses")
        again = partial(g.ask, "/v1/responses", previous_response_id=first["id"])
        assert [(await again(tenant=name))[0] for name in KEYS] == [200, 404]


async def test_a_follow_up_goes_to_the_upstream_that_stored_it(gateway):
    async with gateway(({}, f'{PLAIN[1]}\nroutes = ["chat"]'), PLAIN) as g:
        _, first = await g.ask("/v1/responses")
        await g.reload(lambda text: text.replace('routes = ["chat"]', ""))
        await until(lambda: not g.worker.pipeline.snapshot.fleet.backends[0].not_ready)
        assert (await g.ask("/v1/responses", previous_response_id=first["id"]))[0] == 200
        assert [len(seen) for seen in g.seen] == [0, 2]


async def test_a_reload_drops_no_stream_and_a_bad_file_changes_nothing(gateway):
    async with gateway(({"decode_seconds_per_token": 0.005}, PLAIN[1])) as g:
        assert (await g.ask(tenant="globex"))[0] == 200
        async with g.post(stream=True, max_tokens=60) as stream:
            await stream.content.readline()
            await g.reload(lambda text: text + "\nnonsense = [")
            assert "kvfence.toml" in (await g.log("reload_failed"))[0]["reason"]
            assert (await g.ask(tenant="globex"))[0] == 200
            await g.reload(lambda text: text[: text.rindex("[[tenant]]")].replace("2000", "1999"))
            assert (await g.ask(tenant="globex"))[0] == 401
            assert (await stream.read()).endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("topology", ["disaggregated", "guarded"])
async def test_a_client_that_leaves_in_prefill(gateway, stream, topology):
    release, events = asyncio.Event(), []

    @web.middleware
    async def prefill(request, handler):
        if request.path == COMPLETIONS:
            try:
                await release.wait()
            except asyncio.CancelledError:
                events.append("aborted in prefill")
                raise
        return await handler(request)

    upstream = {"decode_seconds_per_token": 0.002}, f'{PLAIN[1]}\ntopology = "{topology}"'
    async with gateway(upstream, middlewares=[prefill]) as g:
        request = asyncio.ensure_future(g.ask(stream=stream, max_tokens=200))
        await until(lambda: g.seen[0])
        request.cancel()
        await (until(lambda: events) if topology == "guarded" else asyncio.sleep(0.1))
        release.set()
        await g.log("request")
        assert bool(events) is (topology == "guarded")
        assert g.sims[0].engine.stats.aborted == (stream and not events)


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [({}, "cancelled"), ({"n": 2}, "drained"), ({"prompt": ["a", "b"]}, "drained")],
)
async def test_one_sequences_token_does_not_end_anothers_transfer(gateway, fields, outcome):
    @web.middleware
    async def engine(request, handler):
        if request.path != COMPLETIONS:
            return await handler(request)
        reply = web.StreamResponse()
        await reply.prepare(request)
        await reply.write(b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n')
        await release.wait()
        return reply

    release = asyncio.Event()
    async with gateway(PLAIN, middlewares=[engine]) as g:
        async with g.post(stream=True, **fields) as stream:
            await stream.content.readline()
            stream.close()
        await (g.log("request") if outcome == "cancelled" else asyncio.sleep(0.1))
        release.set()
        assert (await g.log("request"))[0]["decision"] == f"forwarded_{outcome}"


async def test_a_padded_content_length_is_a_number_like_any_other(gateway):
    body = json.dumps({"prompt": "Hello."}).encode()
    headers = {"x-api-key": KEYS["acme"], "content-length": f"{len(body):05000}"}
    async with gateway(PLAIN) as g:
        client = HTTPConnection(g.url.removeprefix("http://"), timeout=10)
        with closing(client):
            client.request("POST", COMPLETIONS, body, headers)
            assert (await asyncio.to_thread(client.getresponse)).status == 200


async def test_a_tenants_concurrency_is_its_own(gateway):
    slow = {"decode_seconds_per_token": 0.01}, PLAIN[1]
    async with gateway(slow, tenant="concurrency = 1") as g:
        async with g.post(stream=True, max_tokens=50) as stream:
            assert [(await g.ask(tenant=name))[0] for name in KEYS] == [429, 200]
            await stream.read()
        assert (await g.ask())[0] == 200


def test_aborts_are_capped_and_wear_off():
    quotas = Quotas()
    for _ in range(6):
        quotas.enter("acme", 1, 100, Limits(), now=0)
        quotas.count_abort("acme", per_minute=5, now=0)
    with pytest.raises(Refusal, match="abandoned"):
        quotas.enter("acme", 1, 100, Limits(), now=0)
    quotas.enter("globex", 1, 100, Limits(), now=0)
    quotas.enter("acme", 1, 100, Limits(), now=13)


def test_a_tenants_bytes_in_flight_are_capped():
    quotas, limits = Quotas(), Limits(bytes_in_flight=100)
    for tenant, size in ("acme", 60), ("acme", 40), ("globex", 90):
        quotas.enter(tenant, size, 9, limits, now=0)
    with pytest.raises(Refusal, match="bytes"):
        quotas.enter("acme", 1, 9, limits, now=0)
    quotas.leave("acme", 40)
    quotas.enter("acme", 1, 9, limits, now=0)


async def test_a_pool_of_two_prompts_is_proved_without_evictions(gateway):
    settings = {"prefill_pool": 512, "page_size": 1, "prefill_seconds_per_token": 0}
    async with gateway((settings, 'routes = ["completions"]')) as g:
        salts = {body["cache_salt"] for _, body in g.seen[0]}
    assert 10 <= len(salts) < 35
