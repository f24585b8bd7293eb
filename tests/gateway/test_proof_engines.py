"""Proofs before engines that are balanced, restarted, replaced or hung, on a virtual clock."""

import asyncio
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle
from random import Random

import pytest
from aiohttp import web

from kvfence.gateway.backend import Backend
from kvfence.gateway.http import UpstreamError, resolver
from kvfence.gateway.proof import Attempt, Follower, Leader, RouteState
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.sim import MODEL_NAME, Fault, running
from kvfence.wire.messages import Route
from tests.audit.harness import sim
from tests.audit.virtual_loop import VirtualLoop

CHAT, COMPLETIONS = Route.CHAT, Route.COMPLETIONS
QUICK = {"prefill_seconds_per_token": 2e-5}
SOUND, LEAKY = sim(**QUICK), sim(Fault.SHARED_CACHE, **QUICK)


class Site(AsyncExitStack):
    """Simulators, and the gateway's backends before them."""

    def __init__(self):
        super().__init__()
        self.events = []

    async def engine(self, config=SOUND, *layers, **where):
        """Its port, and a function that stops it."""
        stack = await self.enter_async_context(AsyncExitStack())
        engine = await stack.enter_async_context(running(config, middlewares=layers, **where))
        return int(engine.url.rpartition(":")[2]), stack.aclose

    async def balancer(self, pick):
        """A TCP proxy that calls `pick` for each connection's port."""

        async def copy(reader, writer):
            with suppress(OSError):
                while data := await reader.read(2**16):
                    writer.write(data)
            writer.close()

        async def connect(reader, writer):
            with suppress(OSError, asyncio.CancelledError):
                from_engine, to_engine = await asyncio.open_connection("127.0.0.1", pick())
                try:
                    await asyncio.gather(copy(reader, to_engine), copy(from_engine, writer))
                finally:
                    to_engine.close()
            writer.close()

        server = await asyncio.start_server(connect, "127.0.0.1", 0)
        self.callback(server.close)
        return server.sockets[0].getsockname()[1]

    def backend(self, port, host="127.0.0.1", seed=0, sharing=None, **settings):
        settings = {"routes": (CHAT,), "max_input_tokens": 2000} | settings
        upstream = Upstream(url=f"http://{host}:{port}", name="u", **settings)
        backend = Backend(upstream, None, lambda _, event: self.events.append(event))
        backend.prover._random = Random(seed)
        if sharing:
            sharing.attach([backend.prover])
            self.callback(asyncio.create_task(sharing.run()).cancel)
        backend.start()
        self.callback(backend.retire)
        return backend

    def count(self, kind):
        return sum(event.kind is kind for event in self.events)


def run(scenario):
    async def main():
        async with Site() as site:
            result = await scenario(site)
        await asyncio.sleep(0.1)
        return result

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


def state(backend, route=CHAT, model=MODEL_NAME):
    return backend.prover.state(model, route, "")


async def reaches(backend, wanted, seconds=5, **which):
    async with asyncio.timeout(seconds):
        while state(backend, **which) is not wanted:  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def answers(path, document):
    """A layer that answers GET `path` with what `document` returns."""

    @web.middleware
    async def layer(request, handler):
        return web.json_response(document()) if request.path == path else await handler(request)

    return layer


def models(*names, **fields):
    return {"data": [{"id": name, **fields} for name in names]}


def behind_a_balancer(seed, replicas, leaking, in_turns=False):
    async def scenario(site):
        configs = [LEAKY if n >= replicas - leaking else SOUND for n in range(replicas)]
        ports, random = [(await site.engine(config))[0] for config in configs], Random(seed)
        pick = cycle(ports).__next__ if in_turns else lambda: random.choice(ports)
        backend = site.backend(await site.balancer(pick), seed=seed)
        while not site.events:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        return state(backend)

    return run(scenario)


@pytest.mark.parametrize("replicas", [2, 8])
def test_one_leaking_replica_behind_a_balancer_of_connections_keeps_the_route_closed(replicas):
    found = Counter(behind_a_balancer(seed, replicas, 1, seed % 4 == 0) for seed in range(20))
    assert found[RouteState.LEAKING] >= 19  # the ports' order is not seeded, and a proof can err


@pytest.mark.parametrize("in_turns", [False, True])
@pytest.mark.parametrize("replicas", [2, 8])
def test_sound_replicas_behind_it_open(replicas, in_turns):
    assert behind_a_balancer(0, replicas, 0, in_turns) is RouteState.OPEN


def test_known_replicas_stay_open_and_a_new_one_is_proved():
    async def scenario(site):
        async def replica(config, seed):
            return (await site.engine(config, answers("/server_info", lambda: {"seed": seed})))[0]

        ports, random = [await replica(SOUND, seed) for seed in range(4)], Random(0)
        backend = site.backend(await site.balancer(lambda: random.choice(ports)))
        await reaches(backend, RouteState.OPEN)
        await asyncio.sleep(30)
        assert not site.count(Attempt.CLOSED)
        ports.append(await replica(LEAKY, 4))
        await reaches(backend, RouteState.LEAKING, 40)

    run(scenario)


@pytest.mark.parametrize("seconds", [0, 320])
@pytest.mark.parametrize(("then", "end"), [(SOUND, RouteState.OPEN), (LEAKY, RouteState.LEAKING)])
def test_a_restart_closes_the_route_until_it_is_proved_again(seconds, then, end):
    async def scenario(site):
        port, stop = await site.engine()
        backend = site.backend(port)
        await reaches(backend, RouteState.OPEN)
        await stop()
        await asyncio.sleep(seconds)
        await site.engine(then, port=port)
        await asyncio.sleep(0.001)
        assert site.count(Attempt.CLOSED) == 1
        await reaches(backend, end, 3)
        assert site.count(Attempt.OPENED) == 1 + (then is SOUND)

    run(scenario)


def test_a_restart_of_one_replica_behind_a_balancer_is_seen():
    async def scenario(site):
        engines = [await site.engine() for _ in range(3)]
        backend = site.backend(await site.balancer(cycle(port for port, _ in engines).__next__))
        await reaches(backend, RouteState.OPEN)
        await asyncio.sleep(3)
        port, stop = engines[2]
        await stop()
        await site.engine(LEAKY, port=port)
        await reaches(backend, RouteState.LEAKING)

    run(scenario)


def test_a_nodes_return_closes_the_route_and_its_death_does_not():
    async def scenario(site):
        (router, _), (node, stop) = await site.engine(), await site.engine()
        backend = site.backend(router, nodes=(f"http://127.0.0.1:{node}",))
        await reaches(backend, RouteState.OPEN)
        await stop()
        await asyncio.sleep(10)
        assert not site.count(Attempt.CLOSED)
        await site.engine(port=node)
        await asyncio.sleep(5)
        assert (site.count(Attempt.CLOSED), state(backend)) == (1, RouteState.OPEN)

    run(scenario)


@pytest.mark.parametrize(
    ("path", "document", "closes"),
    [
        ("/server_info", lambda n: {"startup_time": 1.5 + n}, True),
        ("/server_info", lambda n: {"version": f"1.0.{n}"}, True),
        ("/server_info", lambda n: {"disable_radix_cache": bool(n)}, True),
        ("/server_info", lambda n: {"version": "1", "internal_states": [n], "load": n}, False),
        ("/server_info", lambda n: {"version": "1", "requests_started": n}, False),
        ("/v1/models", lambda n: models(MODEL_NAME, *["new"] * n), True),
        ("/v1/models", lambda n: models(MODEL_NAME, created=n), True),
        ("/v1/models", lambda _: models(MODEL_NAME, created=int(_now())), False),
        ("/v1/models", lambda n: {"data": [{"id": MODEL_NAME}, {"id": f"{n}", "parent": "m"}]}, 0),
        ("/workers", lambda n: {"workers": [{"url": "grpc://w", "id": n}]}, True),
        ("/workers", lambda n: {"workers": [{"url": "grpc://w", "load": n}]}, False),
    ],
)
def test_what_is_a_sign_of_a_new_engine(path, document, closes):
    async def scenario(site):
        version = [0]
        port, _ = await site.engine(SOUND, answers(path, lambda: document(version[0])))
        backend = site.backend(port)
        await asyncio.sleep(10)
        version[0] = 1
        await asyncio.sleep(1.1)
        assert site.count(Attempt.CLOSED) == closes
        await asyncio.sleep(10)
        assert (site.count(Attempt.CLOSED), state(backend)) == (closes, RouteState.OPEN)

    run(scenario)


def _now():
    return asyncio.get_running_loop().time()


@pytest.mark.parametrize("listed_while_dead", [False, True])
def test_a_new_address_of_the_name_is_proved_too(monkeypatch, listed_while_dead):
    addresses = ["127.0.0.1", "127.0.0.2"][: 1 + listed_while_dead]

    async def look_up(_):
        return list(addresses)

    async def scenario(site):
        port, _ = await site.engine()
        backend = site.backend(port, "engine.test")
        await reaches(backend, RouteState.OPEN)
        await site.engine(LEAKY, host="127.0.0.2", port=port)
        addresses[1:] = ["127.0.0.2"]
        await reaches(backend, RouteState.LEAKING)

    monkeypatch.setattr(resolver, "look_up", look_up)
    run(scenario)


@pytest.mark.parametrize(("status", "methods"), [(502, "GET POST"), (503, "GET POST"), (0, "GET")])
def test_an_outage_behind_a_proxy_closes_and_service_returns_with_the_engine(status, methods):
    down = []

    @web.middleware
    async def proxy(request, handler):
        if not down or request.method not in methods:
            return await handler(request)
        if not status:
            request.transport.abort()
        return web.Response(status=status or 200)

    async def scenario(site):
        backend = site.backend((await site.engine(SOUND, proxy))[0])
        await reaches(backend, RouteState.OPEN)
        down.append(True)
        await asyncio.sleep(2)
        assert site.count(Attempt.CLOSED)
        await asyncio.sleep(100)
        down.clear()
        await reaches(backend, RouteState.OPEN, 3)

    run(scenario)


def test_errors_that_a_caller_provokes_close_nothing():
    @web.middleware
    async def fragile(request, handler):
        if request.path == "/crash":
            request.transport.abort()
        return (
            web.Response(status=502)
            if request.path in ("/crash", "/fail")
            else await handler(request)
        )

    async def scenario(site):
        backend = site.backend((await site.engine(SOUND, fragile))[0])
        await reaches(backend, RouteState.OPEN)
        for path in ["/crash", "/fail"] * 10:
            with suppress(UpstreamError):
                await backend.pool.fetch("POST", path, b"{}", timeout=5)
            backend.pool.on_outage()
            await asyncio.sleep(0.3)
        assert (site.count(Attempt.CLOSED), state(backend)) == (0, RouteState.OPEN)

    run(scenario)


def test_a_connection_that_timed_out_while_the_gateway_was_busy_closes_nothing():
    uses, stalls = Counter(), []

    @web.middleware
    async def stall(request, handler):
        reply = await handler(request)
        uses[request.transport] += 1
        if request.path == "/v1/models" and uses[request.transport] == 5 and len(stalls) < 3:
            stalls.append(True)
            await reply.prepare(request)
            await reply.write_eof()
            asyncio.get_running_loop()._clock.now += 6
            request.transport.close()
        return reply

    async def scenario(site):
        backend = site.backend((await site.engine(SOUND, stall))[0])
        await asyncio.sleep(60)
        assert (len(stalls), site.count(Attempt.CLOSED), state(backend)) == (3, 0, RouteState.OPEN)

    run(scenario)


@pytest.mark.parametrize("announced", [True, False])
def test_a_server_that_keeps_no_connection_is_served(announced):
    async def scenario(site):
        @web.middleware
        async def closing(request, handler):
            reply = await handler(request)
            if announced:
                reply.force_close()
            else:
                asyncio.get_running_loop().call_later(0.2, request.transport.close)
            return reply

        backend = site.backend((await site.engine(SOUND, closing))[0])
        await asyncio.sleep(5)
        site.events.clear()
        await asyncio.sleep(20)
        assert (site.events, state(backend)) == ([], RouteState.OPEN)

    run(scenario)


def test_a_hung_model_or_route_holds_up_no_other():
    @web.middleware
    async def hang(request, handler):
        hung_model = request.path == CHAT.path and (await request.json())["model"] == "hung"
        if hung_model or request.path == COMPLETIONS.path:
            await asyncio.Event().wait()
        return await handler(request)

    async def scenario(site):
        port, _ = await site.engine(SOUND, hang)
        backend = site.backend(port, models=("hung", MODEL_NAME), routes=(COMPLETIONS, CHAT))
        await reaches(backend, RouteState.OPEN)
        assert backend.not_ready is None
        assert backend.prover.opened == {(MODEL_NAME, CHAT, "")}

    run(scenario)


def test_workers_prove_once_and_open_and_close_together():
    async def scenario(site):
        port, stop = await site.engine()
        ours, theirs = socket.socketpair()
        site.backend(port, sharing=Leader([ours]))
        follower = site.backend(port, sharing=Follower(theirs))
        await reaches(follower, RouteState.OPEN)
        assert ([event.kind for event in site.events], follower.not_ready) == (
            [Attempt.OPENED],
            None,
        )
        await stop()
        await reaches(follower, RouteState.UNPROVEN, 0.1)
        await site.engine(LEAKY, port=port)
        await reaches(follower, RouteState.LEAKING)

    run(scenario)


def test_a_model_that_only_a_follower_was_asked_for_is_proved():
    @web.middleware
    async def unlisted(request, handler):
        return web.Response(status=404) if request.method == "GET" else await handler(request)

    async def scenario(site):
        port, _ = await site.engine(SOUND, unlisted)
        ours, theirs = socket.socketpair()
        site.backend(port, sharing=Leader([ours]))
        follower = site.backend(port, sharing=Follower(theirs))
        await asyncio.sleep(1)
        assert follower.prover.closed(MODEL_NAME, CHAT, "")
        await reaches(follower, RouteState.OPEN)

    run(scenario)


def failing(status):
    @web.middleware
    async def layer(request, handler):
        return web.Response(status=status) if request.method == "POST" else await handler(request)

    return layer


@pytest.mark.parametrize(
    ("engine", "settings", "shape", "status"),
    [
        ((LEAKY,), {}, "", 403),
        ((sim(smallest_prefix=9999, **QUICK),), {}, "", 403),
        ((SOUND, failing(400)), {}, "", 403),
        ((SOUND,), {"isolation": "marker"}, "schema", 403),
        ((SOUND, failing(404)), {}, "", 404),
        ((SOUND, failing(500)), {}, "", 503),
    ],
)
def test_a_customer_is_told_only_whether_to_try_again(engine, settings, shape, status):
    async def scenario(site):
        backend = site.backend((await site.engine(*engine))[0], **settings)
        await asyncio.sleep(5)
        with pytest.raises(Refusal) as refused:
            backend.require_open(MODEL_NAME, CHAT, shape)
        return refused.value

    refusal = run(scenario)
    assert refusal.status == status
    for word in ("salt", "cache", "upstream", "prov", "marker", "isolat", "HTTP"):
        assert word not in refusal.message
