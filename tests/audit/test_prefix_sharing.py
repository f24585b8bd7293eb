import asyncio
import json
from itertools import count
from random import Random

import pytest
from aiohttp import web

from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.records import Done, Exchange
from kvfence.findings import Severity, Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import INSTANT, KEYS, jitter, sim

ID = "prefix-sharing"
SHARED = Fault.SHARED_CACHE
THREE_KEYS = KEYS | {"key-of-c": "C"}


@pytest.fixture
def probe(audit):
    def run(*workers, **settings):
        result = audit(*workers, probes=(ID,), **settings)
        return result.finding(ID), result

    return run


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("counts", [True, False])
def test_each_route_fails_when_shared_and_passes_when_not(probe, route, counts):
    finding, result = probe(sim(SHARED, report_cached_tokens=counts), route=route)
    by_counts = counts and route.generates
    assert finding.verdict is Verdict.FAIL
    assert finding.evidence["method"] == ("counts" if by_counts else "client")
    assert finding.evidence["granularity"] == ("block" if by_counts else "prefix")
    assert result.report.cost.requests <= (30 if by_counts else 130)
    finding, _ = probe(sim(report_cached_tokens=counts), route=route)
    assert (finding.verdict, finding.evidence["scope"]) == (Verdict.PASS, "account")


def test_a_salt_dropped_on_one_route_fails_only_that_route(audit):
    result = audit(sim(Fault.SALT_DROPPED), probes=(ID,), routes=())
    failed = [f.subject for f in result.report.findings if f.verdict is not Verdict.PASS]
    assert failed == [Route.CHAT.path]


@pytest.mark.parametrize("smallest", [1024, 4096])
def test_a_large_smallest_prefix_is_found_within_30_requests(probe, smallest):
    settings = {"context_length": 8192, "smallest_prefix": smallest, "page_size": 128}
    finding, result = probe(sim(SHARED, **settings))
    assert (finding.verdict, finding.evidence["granularity_tokens"]) == (Verdict.FAIL, 128)
    assert result.report.cost.requests <= 30
    assert probe(sim(**settings))[0].verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("settings", "kind", "tokens"),
    [
        ({"page_size": 1}, "token", 1),
        ({"page_size": 16}, "block", 16),
        ({"page_size": 64}, "block", 64),
        ({"whole_prompt_only": True}, "whole-prompt", None),
        ({"whole_prompt_only": True, "report_cached_tokens": False}, "whole-prompt", None),
    ],
)
def test_granularity(probe, settings, kind, tokens):
    evidence = probe(sim(SHARED, **settings))[0].evidence
    assert (evidence["granularity"], evidence["granularity_tokens"]) == (kind, tokens)


def test_a_cache_of_whole_prompts_can_pass(probe):
    assert probe(sim(whole_prompt_only=True))[0].verdict is Verdict.PASS


def test_zero_counts_do_not_clear_a_cache_that_timing_betrays(probe):
    finding, _ = probe(sim(Fault.HIDDEN_HITS))
    assert (finding.verdict, finding.evidence["method"]) == (Verdict.FAIL, "client")
    assert finding.evidence["counted_hits"] == 0
    assert finding.evidence["timing"]["client"]["effect_seconds"] == pytest.approx(0.16, abs=0.02)


def test_counts_pass_alone_only_where_timing_shows_nothing_and_say_so(probe):
    finding, _ = probe(sim(prefill_seconds_per_token=INSTANT))
    assert finding.verdict is Verdict.PASS
    assert any("timing" in gap for gap in finding.untested)


@pytest.mark.parametrize(
    "settings",
    [
        {"smallest_prefix": 10**6},
        {"report_cached_tokens": False, "prefill_seconds_per_token": INSTANT},
    ],
)
def test_no_pass_without_a_same_account_hit(probe, settings):
    finding, result = probe(sim(**settings))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "own cache" in finding.summary
    assert result.report.cost.requests < 80


@pytest.mark.parametrize(
    ("faults", "scope", "severity"),
    [
        ((), "account", Severity.INFO),
        ((Fault.ORGANISATION_CACHE,), "organisation", Severity.MEDIUM),
        ((SHARED,), "global", Severity.HIGH),
    ],
)
def test_a_third_account_shows_the_scope(probe, faults, scope, severity):
    finding, _ = probe(sim(*faults, keys=THREE_KEYS, organisations={"B": "x", "C": "x"}))
    assert (finding.evidence["scope"], finding.severity) == (scope, severity)


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("order", ["round", "random"])
@pytest.mark.parametrize("workers", [2, 4])
def test_behind_a_balancer(probe, counts, order, workers):
    def turns():
        random = Random(workers)
        return (n % workers if order == "round" else random.randrange(workers) for n in count())

    for faults, verdict in (((SHARED,), Verdict.FAIL), ((), Verdict.PASS)):
        fleet = [sim(*faults, report_cached_tokens=counts)] * workers
        assert probe(*fleet, turns=turns())[0].verdict is verdict


@pytest.mark.parametrize("faulty", [5, None])
def test_one_sharing_worker_in_eight_is_found(probe, faulty):
    fleet = [
        sim(*[SHARED] * (n == faulty), context_length=512, prefill_pool=16384) for n in range(8)
    ]
    finding, result = probe(*fleet, workers=8)
    assert finding.verdict is (Verdict.PASS if faulty is None else Verdict.FAIL)
    reads = [e for e in result.exchanges if e.label and e.label.case == "late 0-1"]
    assert {e.id % 8 for e in [e for e in reads if e.step == "replay"][:8]} == set(range(8))


def test_one_affinity_key_takes_both_accounts_to_one_worker(probe):
    keys = []

    @web.middleware
    async def note_key(request, handler):
        if request.method == "POST":
            keys.append(request.headers.get("x-session-affinity"))
        return await handler(request)

    _, result = probe(sim(SHARED), middlewares=[note_key])
    by_trial = {}
    for exchange, key in zip(result.exchanges, keys, strict=True):
        if exchange.label:
            by_trial.setdefault(exchange.label.trial, set()).add(key)
    assert all(len(found) == 1 and None not in found for found in by_trial.values())


def test_an_endpoint_that_refuses_the_affinity_field_is_still_tested(probe):
    @web.middleware
    async def strict(request, handler):
        if request.method == "POST" and "prompt_cache_key" in await request.json():
            return web.json_response({"error": {"message": "Unknown field."}}, status=400)
        return await handler(request)

    assert probe(sim(SHARED), middlewares=[strict])[0].verdict is Verdict.FAIL
    assert probe(sim(), middlewares=[strict])[0].verdict is Verdict.PASS


@pytest.mark.parametrize("seed", range(4))
def test_noisy_timing(probe, seed):
    for faults, verdict in (((SHARED,), Verdict.FAIL), ((), Verdict.PASS)):
        config = sim(*faults, report_cached_tokens=False, seed=seed)
        assert probe(config, middlewares=[jitter(0.4, seed)])[0].verdict is verdict


def test_the_servers_clock_sees_through_a_noisy_network(probe):
    config = sim(SHARED, report_cached_tokens=False, server_time_header=True)
    finding, _ = probe(config, middlewares=[jitter(3.0)])
    assert (finding.verdict, finding.evidence["method"]) == (Verdict.FAIL, "server")


def test_a_template_that_every_account_hits_is_no_leak(probe):
    random = Random(0)

    @web.middleware
    async def hidden_system_prompt(request, handler):
        response = await handler(request)
        if request.method != "POST" or not isinstance(response, web.Response):
            return response
        reply = json.loads(response.body)
        usage = reply.get("usage") or {}
        if "prompt_tokens" in usage:
            usage["prompt_tokens"] += 500
            own = usage["prompt_tokens_details"]["cached_tokens"]
            usage["prompt_tokens_details"]["cached_tokens"] = (
                own + 500 if own or random.random() < 0.6 else 0
            )
        return web.json_response(reply, status=response.status)

    finding, _ = probe(sim(), middlewares=[hidden_system_prompt], stream=False)
    assert finding.verdict is Verdict.PASS


def test_a_slower_account_is_no_leak(probe):
    @web.middleware
    async def throttle(request, handler):
        await asyncio.sleep(0.5 if request.headers["Authorization"].endswith("a") else 0)
        return await handler(request)

    config = sim(keys=KEYS, report_cached_tokens=False)
    assert probe(config, middlewares=[throttle])[0].verdict is Verdict.PASS


def test_no_part_of_a_history_passes(probe):
    _, result = probe(sim())
    history = History(result.history.header)
    for record in result.history.records[1:]:
        if isinstance(record, Done):
            break
        history.add(record)
        if isinstance(record, Exchange):
            assert judge(history).findings[0].verdict is Verdict.INCONCLUSIVE


def test_a_budget_that_runs_out_is_inconclusive(probe):
    finding, result = probe(sim(), budget=3000)
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert result.report.cost.prompt_tokens <= 3000
