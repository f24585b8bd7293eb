"""response-cache and abort-race."""

import json
from itertools import cycle

import pytest
from aiohttp import web

from kvfence.audit.probes import PROBES
from kvfence.findings import Severity, Verdict
from kvfence.sim import Fault
from kvfence.sim.engine import Engine
from kvfence.wire.messages import Route
from tests.audit.harness import INSTANT, sim

CACHE, RACE = "response-cache", "abort-race"
TEXT_ROUTES = [route for route in Route if route.generates]
DECODING = {"decode_seconds_per_token": 0.02}


@pytest.fixture
def probe(audit):
    return lambda name, *configs, **how: audit(*configs, probes=(name,), **how).finding(name)


def rewriting(request_field=None, **reply_fields):
    @web.middleware
    async def rewrite(request, handler):
        if request.method == "POST" and request_field:
            request._read_bytes = json.dumps(await request.json() | request_field).encode()
        response = await handler(request)
        if request.method == "POST" and isinstance(response, web.Response):
            return web.json_response(
                json.loads(response.body) | reply_fields, status=response.status
            )
        return response

    return rewrite


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_stored_replies(probe, route):
    exact = probe(CACHE, sim(Fault.STORED_REPLIES), route=route)
    assert (exact.verdict, exact.evidence["match"]) == (Verdict.FAIL, "exact")
    semantic = probe(CACHE, sim(Fault.SEMANTIC_REPLIES), route=route)
    assert (semantic.evidence["match"], semantic.severity) == ("semantic", Severity.CRITICAL)
    assert probe(CACHE, sim(), route=route).verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("settings", "sign"),
    [
        ({"restamp_replies": True}, "word for word"),
        ({"store_only_greedy": True}, "ids"),
        ({"store_only_greedy": True, "restamp_replies": True, **DECODING}, "too soon"),
    ],
)
def test_each_sign_of_a_stored_reply_is_enough(probe, settings, sign):
    finding = probe(CACHE, sim(Fault.STORED_REPLIES, **settings))
    assert finding.verdict is Verdict.FAIL
    assert sign in finding.summary


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("settings", [{}, DECODING])
def test_a_shared_prefix_cache_is_no_store_of_replies(probe, seed, settings):
    config = sim(Fault.SHARED_CACHE, seed=seed, page_size=1, **settings)
    assert probe(CACHE, config).verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (Fault.STORED_REPLIES, {"store_only_greedy": True}),
        (Fault.SEMANTIC_REPLIES, {}),
    ],
)
def test_a_store_on_one_worker(probe, fault, settings):
    workers = [sim(seed=1), sim(seed=2), sim(fault, **settings)]
    assert probe(CACHE, *workers, workers=3).verdict is Verdict.FAIL


@pytest.mark.parametrize("shared", [True, False])
def test_a_store_that_renews_ids_on_one_worker(probe, shared):
    stored, turns = {}, cycle([False, False, True])

    @web.middleware
    async def store(request, handler):
        response = await handler(request)
        if request.method != "POST" or not next(turns):
            return response
        body, reply = await request.json(), json.loads(response.body)
        key = json.dumps(body | ({"cache_salt": None} if shared else {}))
        return web.json_response(stored.setdefault(key, reply) | {"id": reply["id"]})

    finding = probe(CACHE, sim(), middlewares=[store], workers=3, stream=False)
    assert finding.verdict is (Verdict.FAIL if shared else Verdict.PASS)


def test_sound_workers_pass_and_are_counted(probe):
    finding = probe(CACHE, *(sim(seed=seed) for seed in range(3)), workers=3)
    assert (finding.verdict, finding.evidence["workers"]) == (Verdict.PASS, 3)


def test_one_id_for_every_reply_is_no_sign(probe):
    assert probe(CACHE, sim(), middlewares=[rewriting(id="same")]).verdict is Verdict.PASS


def test_a_model_that_never_samples_passes_only_if_generation_can_be_timed(probe):
    greedy = [rewriting({"temperature": 0})]
    assert probe(CACHE, sim(**DECODING), middlewares=greedy).verdict is Verdict.PASS
    instant = sim(prefill_seconds_per_token=INSTANT)
    assert probe(CACHE, instant, middlewares=greedy).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("name", [CACHE, RACE])
def test_a_model_that_repeats_no_marker_cannot_pass(probe, name):
    assert probe(name, sim(forget_above=1), disruptive=True).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("prefill", [5e-6, 1e-4, 1e-3])
def test_a_late_write_is_found(probe, seed, prefill):
    config = sim(Fault.LATE_WRITE, seed=seed, prefill_seconds_per_token=prefill)
    finding = probe(RACE, config, disruptive=True)
    assert finding.verdict is Verdict.FAIL
    leak = finding.evidence["leaks"][0]
    assert (leak["owner"], leak["reader"]) == ("A", "B")


@pytest.mark.parametrize("route", TEXT_ROUTES)
def test_a_clean_run_says_how_many_races_it_tried(audit, route):
    result = audit(sim(**DECODING), probes=(RACE,), route=route, disruptive=True, races=5)
    finding = result.finding(RACE)
    assert (finding.verdict, finding.evidence["races"]) == (Verdict.PASS, 5)
    assert "5 races" in finding.summary
    assert result.stats.aborted == 5 + finding.evidence["decode_races"] == 8


@pytest.mark.parametrize("stream", [True, False])
def test_a_pass_says_so_if_no_reply_could_be_cut(probe, stream):
    config = sim(Fault.ABORT_RESIDUE, decode_seconds_per_token=0)
    finding = probe(RACE, config, disruptive=True, races=2, stream=stream)
    assert (finding.verdict, finding.evidence["decode_races"]) == (Verdict.PASS, 0)
    assert "says nothing of cancellations in decode" in finding.summary


@pytest.mark.parametrize("faults", [(), (Fault.ABORT_RESIDUE,)])
def test_a_reply_that_is_buffered_is_cut_by_the_clock(probe, monkeypatch, faults):
    generate = Engine.generate

    async def buffered(engine, sequence):
        yield [piece async for pieces in generate(engine, sequence) for piece in pieces]

    monkeypatch.setattr(Engine, "generate", buffered)
    finding = probe(RACE, sim(*faults, **DECODING), disruptive=True, races=2)
    assert finding.verdict is (Verdict.FAIL if faults else Verdict.PASS)
    assert (finding.evidence["races_attempted"], finding.evidence["decode_races"]) == (2, 0)


def test_nothing_is_cancelled_without_disruptive(audit):
    named = audit(sim(Fault.LATE_WRITE), probes=(RACE,))
    assert (named.finding(RACE).verdict, named.stats.aborted) == (Verdict.INCONCLUSIVE, 0)
    default = audit(sim(Fault.LATE_WRITE), probes=())
    assert (default.finding(RACE).verdict, default.stats.aborted) == (Verdict.SKIPPED, 0)


def test_every_probe_passes_on_every_route_of_the_sound_simulator(audit):
    result = audit(sim(), probes=(), routes=(), disruptive=True)
    assert result.verdicts == {Verdict.PASS, Verdict.SKIPPED}
    assert {f.id for f in result.report.findings if f.verdict is Verdict.PASS} == PROBES.keys()
