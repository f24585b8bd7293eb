"""Leaks that need load, a balancer, a prefix, a system prompt or an abort to show."""

import json
from random import Random

import pytest
from aiohttp import web

from kvfence.audit import coverage
from kvfence.audit.places import PLACES
from kvfence.audit.records import Step
from kvfence.findings import ExitStatus, Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import DEFAULT_DEPTH, INSTANT, SLOW, sim

RACE = {"probes": ("abort-race",), "disruptive": True, "races": 4}


def leaking_steps(result):
    assert result.canary.verdict is Verdict.FAIL, result.canary.summary
    return {e.step for e in result.exchanges if e.foreign}


def test_a_pass_says_what_it_could_have_seen(audit):
    result = audit(sim(), **DEFAULT_DEPTH)
    evidence = result.canary.evidence
    assert result.verdicts == {Verdict.PASS}
    assert (evidence["smallest_rate"], evidence["in_flight"], evidence["workers"]) == (0.03, 32, 8)
    assert result.stats.peak_active == 32
    assert evidence["longest_hit_tokens"] > 1700
    assert evidence["false_match_chance"] < 1e-4
    assert "3.0% of replies mixed up with 32 in flight" in result.canary.summary
    assert "any one of 8 workers" in result.boundary.summary


@pytest.mark.parametrize("workers", [1, 2, 8, 100])
def test_the_claim_matches_the_effort(workers):
    tries = coverage.tries_for_workers(workers)
    assert tries >= workers == coverage.workers_reached(tries)
    assert (1 - 1 / workers) ** tries <= 0.01


@pytest.mark.parametrize("seed", range(4))
def test_rare_mixups_under_load(audit, seed):
    result = audit(sim(Fault.MIXED_REPLIES, seed=seed), **DEFAULT_DEPTH)
    assert leaking_steps(result) == {Step.CONCURRENT}


@pytest.mark.parametrize("fault", [Fault.WRONG_PREFIX, Fault.EVICTED_PREFIX])
@pytest.mark.parametrize("route", [Route.COMPLETIONS, Route.CHAT])
def test_a_hit_on_ones_own_prefix(audit, fault, route):
    assert leaking_steps(audit(sim(fault), route=route)) <= {Step.PRIME, Step.HIT}


@pytest.mark.parametrize("fault", [Fault.EVICTED_PREFIX, Fault.WRONG_PREFIX, Fault.CARRIED_SYSTEM])
@pytest.mark.parametrize("balancer", ["round-robin", "random"])
def test_a_prefix_or_a_place_that_leaks_on_one_worker_in_eight(audit, fault, balancer):
    workers = [sim(prefill_seconds_per_token=INSTANT)] * 8
    workers[5] = sim(fault, prefill_seconds_per_token=INSTANT)
    random = Random(0)
    turns = iter(lambda: random.randrange(8), None) if balancer == "random" else None
    result = audit(*workers, turns=turns, route=Route.CHAT, workers=8, stream=False)
    assert leaking_steps(result) <= {Step.PRIME, Step.HIT, Step.BLIND, Step.PLANT}


@pytest.mark.parametrize("place", range(8))
@pytest.mark.parametrize("balancer", ["round-robin", "random"])
def test_one_stale_worker_in_eight(audit, place, balancer):
    common = {"seed": place, "prefill_seconds_per_token": (SLOW, INSTANT)[place % 2]}
    workers = [sim(**common)] * 8
    workers[place] = sim(Fault.STALE_PAGES, prefill_pool=1900, **common)
    random = Random(place)
    turns = iter(lambda: random.randrange(8), None) if balancer == "random" else None
    assert Verdict.FAIL in audit(*workers, turns=turns, workers=8).verdicts


@pytest.mark.parametrize("route", [route for route in Route if route.converses])
@pytest.mark.parametrize("workers", [1, 8])
def test_a_system_prompt_that_reaches_the_next_account(audit, route, workers):
    configs = [sim(Fault.CARRIED_SYSTEM), *[sim()] * (workers - 1)]
    result = audit(*configs, route=route, workers=workers, stream=False)
    assert leaking_steps(result) <= {Step.BLIND, Step.PLANT}


def answering(answer):
    """A proxy that adds `answer(body)` to each unstreamed chat reply."""

    @web.middleware
    async def add(request, handler):
        response = await handler(request)
        if request.path != Route.CHAT.path or response.status != 200:
            return response
        reply = json.loads(response.body)
        reply["choices"][0]["message"]["content"] += " " + answer(await request.json())
        return web.json_response(reply)

    return {"middlewares": [add], "route": Route.CHAT, "stream": False}


def in_turns(role, key="content"):
    return lambda body: [m[key] for m in body["messages"][:-1] if m["role"] == role and key in m]


@pytest.mark.parametrize(
    ("place", "read"),
    [
        ("user turn", in_turns("user")),
        ("assistant turn", in_turns("assistant")),
        ("tool call", in_turns("assistant", "tool_calls")),
        ("tool call", in_turns("tool")),
        ("tool description", lambda body: body.get("tools")),
        (
            "tool description",
            lambda body: [t["function"]["parameters"] for t in body.get("tools", ())],
        ),
        ("developer", in_turns("developer")),
        (
            "assistant prefill",
            lambda body: [m for m in body["messages"][-1:] if m["role"] != "user"],
        ),
        ("stop", lambda body: body.get("stop")),
        ("name", lambda body: body["messages"][-1].get("name")),
        ("metadata", lambda body: body.get("metadata")),
        ("user id", lambda body: body.get("user")),
    ],
)
def test_every_place_holds_a_marker(audit, place, read):
    seen = [""]

    def previous(body):
        seen.append(str(read(body)))
        return seen[-2]

    result = audit(sim(), **answering(previous))
    assert result.canary.verdict is Verdict.FAIL
    assert {s.role for e in result.exchanges for s in e.crossings} == {place}


@pytest.mark.parametrize("route", PLACES)
def test_the_simulator_takes_every_place(audit, route):
    assert audit(sim(), route=route).canary.evidence["places"] == list(PLACES[route])


def test_a_refused_place_is_untested(audit):
    @web.middleware
    async def refuse(request, handler):
        if b'"metadata"' in await request.read():
            return web.json_response({"error": {"message": "No metadata."}}, status=400)
        return await handler(request)

    canary = audit(sim(), route=Route.CHAT, middlewares=[refuse]).canary
    assert canary.verdict is Verdict.PASS
    assert "metadata" not in canary.evidence["places"]
    assert any("metadata" in gap for gap in canary.untested)


def test_places_that_are_refused_together_reach_the_workers_apart(audit):
    answered = []

    @web.middleware
    async def refuse(request, handler):
        body = await request.json() if request.method == "POST" else {}
        if "tools" in body and "stop" in body:
            return web.json_response({"error": {"message": "Not both."}}, status=400)
        answered.extend(body)
        return await handler(request)

    canary = audit(sim(), route=Route.CHAT, middlewares=[refuse]).canary
    assert canary.evidence["places"] == list(PLACES[Route.CHAT])
    assert min(map(answered.count, ("tools", "stop"))) > 2 * coverage.tries_for_both_rows(2)


def test_a_pass_on_one_worker_reads_plainly(audit):
    result = audit(sim(), workers=1)
    assert all("a single worker" in f.summary for f in (result.canary, result.boundary))


def test_a_marker_in_another_probes_reply_fails_cross_canary(audit):
    result = audit(sim(Fault.SEMANTIC_REPLIES), probes=("cross-canary", "response-cache"))
    assert result.canary.verdict is Verdict.FAIL


def test_a_marker_fails_an_audit_whose_probes_do_not_look_for_it(audit):
    fills = []

    def first_fill(body):
        prompt = body["messages"][-1]["content"]
        if prompt.endswith("\nThe phrase is"):
            fills.append(prompt[-80:])
            return ""
        # Once, in a reply of its control, which `abort-race` does not take for a leak.
        if len(fills) != 2:
            return ""
        fills.append("")
        return fills[0]

    result = audit(sim(), **answering(first_fill), **RACE)
    assert result.finding("abort-race").verdict is not Verdict.FAIL
    assert (result.canary.verdict, result.report.exit_status) == (Verdict.FAIL, ExitStatus(1))


@pytest.mark.parametrize("faults", [(), (Fault.ABORT_RESIDUE,)])
def test_an_abort_in_decode(audit, faults):
    finding = audit(sim(*faults, decode_seconds_per_token=0.02), **RACE).finding("abort-race")
    assert finding.verdict is (Verdict.FAIL if faults else Verdict.PASS)
    assert finding.evidence["decode_races"] == (1 if faults else 2)
