"""The prover, with the real pool, stamp and admission, before simulators on a virtual clock."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import count, cycle
from random import Random

import aiohttp
import pytest
from aiohttp import web

from kvfence.gateway import stamp
from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import HttpPool
from kvfence.gateway.proof import Attempt, Prover, RouteState
from kvfence.gateway.proof.prover import MAX_UNLISTED
from kvfence.gateway.settings import Upstream
from kvfence.sim import MODEL_NAME, Fault, running
from kvfence.wire.messages import Route
from tests.audit.harness import _balancer, jitter, sim
from tests.audit.virtual_loop import VirtualLoop

CHAT, COMPLETIONS = Route.CHAT, Route.COMPLETIONS


class Rig:
    """`edit` changes each body on its way in, or answers in the upstream's place."""

    def __init__(self, edit):
        self.edit = edit
        self.bodies = []
        self.events = []

    @web.middleware
    async def intercept(self, request, handler):
        if request.method == "POST" and request.path in {route.path for route in Route}:
            body = await request.json()
            self.bodies.append(body)
            if self.edit and (answer := self.edit(body)) is not None:
                return answer
            request._read_bytes = json.dumps(body).encode()
        return await handler(request)

    async def until(self, condition):
        for _ in range(3000):
            if condition():
                return
            await asyncio.sleep(0.5)
        pytest.fail(f"it never happened: {self.events[-3:]}")

    async def event(self, kind):
        start = len(self.events)
        await self.until(lambda: any(event.kind is kind for event in self.events[start:]))

    def state(self, route=CHAT, shape=""):
        return self.prover.state(MODEL_NAME, route, shape)

    def closed(self, route=CHAT, shape=""):
        return self.prover.closed(MODEL_NAME, route, shape)


def prove(*workers, first=None, then=None, edit=None, turns=None, layers=(), **settings):
    async def main():
        rig = Rig(edit)
        async with AsyncExitStack() as stack:
            middlewares = [*layers, rig.intercept]
            if others := workers[1:]:
                urls = [(await stack.enter_async_context(running(w))).url for w in others]
                session = await stack.enter_async_context(aiohttp.ClientSession())
                middlewares.append(_balancer(session, urls, turns or cycle(range(len(workers)))))
            url = (
                await stack.enter_async_context(running(workers[0], middlewares=middlewares))
            ).url
            defaults = {"routes": (CHAT,), "max_input_tokens": 2000, "proof_seconds": 20}
            upstream, pool = Upstream(url=url, name="u", **defaults | settings), HttpPool(url)
            stack.callback(pool.retire)
            admission = Admitter(upstream, pool, None)
            rig.prover = Prover(upstream, None, admission, rig.events.append, random=Random(1))
            tasks = [asyncio.create_task(part.run()) for part in (admission, rig.prover)]
            try:
                assert bool(rig.closed()) == upstream.verify_salt
                if first:
                    await first(rig)
                await rig.until(lambda: rig.prover.settled and not admission.not_ready)
                if then:
                    await then(rig)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        return rig

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


def lose_salt(body):
    body.pop("cache_salt", None)


@pytest.mark.parametrize("route", [route for route in Route if route.generates])
def test_a_sound_route_opens_cheaply(route):
    rig = prove(sim(), routes=(route,))
    assert rig.prover.states() == [(MODEL_NAME, route, "", RouteState.OPEN)]
    assert rig.closed(route) is None
    assert rig.prover.any_open
    assert len(rig.bodies) <= 25


def test_a_lost_salt_closes_only_its_route():
    rig = prove(sim(Fault.SALT_DROPPED), routes=(CHAT, COMPLETIONS), proof_seconds=600)
    assert (rig.state(), rig.state(COMPLETIONS)) == (RouteState.LEAKING, RouteState.OPEN)
    assert 'isolation = "marker"' in rig.closed()
    assert sum("messages" in body for body in rig.bodies) <= 8


def test_an_absent_route_costs_one_request():
    rig = prove(sim(routes={"completions"}))
    assert (rig.state(), len(rig.bodies), rig.prover.any_open) == (RouteState.ABSENT, 1, False)


def test_unchecked_sends_nothing():
    rig = prove(sim(Fault.SHARED_CACHE), verify_salt=False, then=lambda _: asyncio.sleep(4))
    assert (rig.state(), rig.closed(), rig.bodies) == (RouteState.UNCHECKED, None, [])


@pytest.mark.parametrize("layers", [(), (jitter(0.03),)])
@pytest.mark.parametrize(
    ("config", "state"),
    [
        (sim(Fault.HIDDEN_HITS), RouteState.LEAKING),
        (sim(report_cached_tokens=False), RouteState.OPEN),
        (sim(Fault.SHARED_CACHE, report_cached_tokens=False), RouteState.LEAKING),
    ],
)
def test_timing_decides_where_counts_are_missing_or_wrong(config, state, layers):
    assert prove(config, layers=layers).state() is state


def test_no_cache_stays_closed_and_backs_off():
    async def wait(rig):
        await asyncio.sleep(200)

    rig = prove(sim(smallest_prefix=9999), then=wait, proof_seconds=600)
    assert rig.state() is RouteState.UNPROVEN
    assert "verify_salt = false" in rig.closed()
    assert [event.kind for event in rig.events] in ([Attempt.MISSED] * n for n in (2, 3))


def test_a_large_smallest_prefix_is_reached():
    config = sim(smallest_prefix=1024, page_size=128, context_length=16384)
    assert prove(config, max_input_tokens=16000).state() is RouteState.OPEN


def test_nothing_over_the_limit_is_sent():
    rig = prove(sim(Fault.HANG, prefill_pool=505), max_input_tokens=505, routes=(COMPLETIONS,))
    assert rig.state(COMPLETIONS) is RouteState.OPEN
    assert max(len(body["prompt"].split()) for body in rig.bodies) < 505


def test_a_tier_that_shares_only_long_prompts_is_found():
    def edit(body):
        if len(body["messages"][0]["content"].split()) > 256:
            lose_salt(body)

    assert prove(sim(), edit=edit).state() is RouteState.LEAKING


@pytest.mark.parametrize("at_random", [False, True])
@pytest.mark.parametrize("leaking", [None, 0, 1, 2])
def test_balancers(leaking, at_random):
    random = Random(leaking or 0)
    workers = [sim(Fault.SHARED_CACHE) if n == leaking else sim() for n in range(3)]
    rig = prove(*workers, turns=(random.randrange(3) for _ in count()) if at_random else None)
    assert rig.state() is (RouteState.OPEN if leaking is None else RouteState.LEAKING)


def test_once_open_only_a_leak_closes_and_only_a_full_proof_reopens():
    salts = count()

    async def then(rig):
        first = len(rig.bodies)
        await rig.event(Attempt.HELD)
        assert len(rig.bodies) - first <= 5
        rig.edit = lambda body: body.update(cache_salt=str(next(salts)))  # as if all were evicted
        await rig.event(Attempt.MISSED)
        for answer in ({"status": 500}, {"status": 404}, {"text": "<html>"}):
            rig.edit = lambda _, answer=answer: web.Response(**answer)
            await rig.event(Attempt.ERROR)
            assert rig.closed() is None
        rig.edit = lose_salt
        await rig.event(Attempt.LEAKED)
        rig.edit = lambda _: web.Response(status=500)
        await rig.event(Attempt.ERROR)
        assert rig.state() is RouteState.LEAKING
        rig.edit, before = None, len(rig.bodies)
        await rig.event(Attempt.OPENED)
        assert len(rig.bodies) - before > first

    assert prove(sim(), then=then).state() is RouteState.OPEN


def test_a_route_that_failed_is_tried_again():
    async def then(rig):
        assert "HTTP 503" in rig.closed()
        rig.edit = None
        await rig.event(Attempt.OPENED)

    assert prove(sim(), edit=lambda _: web.Response(status=503), then=then).closed() is None


def test_an_unreachable_upstream_settles_closed():
    @web.middleware
    async def cut(request, handler):
        request.transport.abort()
        return web.Response()

    rig = prove(sim(), layers=[cut], models=(MODEL_NAME,))
    assert rig.closed()
    assert not rig.prover.any_open


def test_responses_are_not_stored_and_a_longer_reply_is_asked_for_if_need_be():
    def edit(body):
        return web.Response(status=400) if body["max_output_tokens"] < 16 else None

    rig = prove(sim(), edit=edit, routes=(Route.RESPONSES,))
    assert rig.state(Route.RESPONSES) is RouteState.OPEN
    assert {(body["store"], body["stream"]) for body in rig.bodies} == {(False, False)}


def test_unlisted_models_are_proven_on_sight_within_a_bound():
    @web.middleware
    async def unlisted(request, handler):
        return web.Response(status=404) if request.method == "GET" else await handler(request)

    async def then(rig):
        await rig.until(lambda: rig.closed() is None)
        for n in range(100):
            assert rig.prover.closed(f"made-up-{n}", CHAT, "")
        assert len(rig.prover.states()) == MAX_UNLISTED
        assert "made-up" not in str(rig.prover.states())
        assert MODEL_NAME not in str(rig.events)

    assert prove(sim(), layers=[unlisted], then=then).closed() is None


@pytest.mark.parametrize("route", [route for route in Route if route.generates])
def test_markers_isolate_without_a_salt(route):
    def drop_tools(body):
        body.pop("tools", None)

    config = sim(Fault.SHARED_CACHE, page_size=128)
    rig = prove(config, isolation="marker", routes=(route,), edit=drop_tools)
    found = {shape: state for _, _, shape, state in rig.prover.states()}
    assert found == dict.fromkeys(stamp.SHAPES[route], RouteState.OPEN)
    assert "leave that part out" in rig.closed(route, "schema")


@pytest.mark.parametrize(("lead", "leaks"), [("fixed", False), ("names", True), ("text", True)])
def test_what_a_template_puts_before_the_marker(lead, leaks):
    def template(body):
        if tools := body.pop("tools", None):
            functions, system = [tool["function"] for tool in tools], body["messages"][0]
            first = {
                "fixed": "You may call these tools. " * 20,
                "names": " ".join(sorted(function["name"] for function in functions)),
                "text": max((function["description"] for function in functions), key=len)[-200:],
            }[lead]
            system["content"] = first + system["content"] + json.dumps(tools)

    rig = prove(sim(Fault.SHARED_CACHE), isolation="marker", edit=template)
    assert len(rig.prover.states()) == len(stamp.SHAPES[CHAT])
    for _, _, shape, state in rig.prover.states():
        assert state is (RouteState.LEAKING if leaks and "tools" in shape else RouteState.OPEN), (
            shape
        )


@pytest.mark.parametrize("route", [route for route in Route if route.converses])
def test_a_template_that_moves_the_marker_to_the_last_turn_stays_closed(route):
    def template(body):
        body.pop("tools", None)
        turns = body["input" if route is Route.RESPONSES else "messages"]
        system = body.pop("system", None) or body.pop("instructions", None)
        system = system or turns.pop(0)["content"]
        turns[-1] = {"role": "user", "content": system + json.dumps(turns[-1]["content"])}

    config = sim(Fault.SHARED_CACHE, page_size=128)
    rig = prove(config, isolation="marker", routes=(route,), edit=template)
    assert {state for *_, state in rig.prover.states()} == {RouteState.LEAKING}


@pytest.mark.parametrize("down", ["GET", "POST"])
def test_a_late_upstream_is_ready_only_once_all_of_its_models_routes_are_tried(down):
    up = asyncio.Event()

    @web.middleware
    async def late(request, handler):
        if request.method == down and not up.is_set():
            return web.Response(status=503)
        return await handler(request)

    async def first(rig):
        rigs.append(rig)
        await asyncio.sleep(30)
        up.set()
        await rig.until(lambda: rig.prover.ready)

    def watch(body):
        seen.add((rigs[0].prover.ready, len(rigs[0].prover.opened)))

    rigs, seen, routes = [], set(), (CHAT, COMPLETIONS)
    rig = prove(sim(), first=first, layers=[late], edit=watch, routes=routes, proof_seconds=600)
    assert [rig.closed(route) for route in routes] == [None, None]
    assert seen == {(False, 0), (False, 1)}
