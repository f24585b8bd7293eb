"""cross-canary and length-boundary on the simulator: where each must fire, and where not."""

from random import Random

import pytest
from aiohttp import web

from kvfence.audit.accounts import load_accounts
from kvfence.audit.records import Step
from kvfence.findings import ExitStatus, Severity, Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Ending
from tests.audit.harness import (
    INSTANT,
    ROUTES,
    SLOW,
    counts,
    errors_above,
    prompt_tokens,
    sim,
)

PASS, FAIL, INCONCLUSIVE = Verdict.PASS, Verdict.FAIL, Verdict.INCONCLUSIVE

each_route = pytest.mark.parametrize("route", ROUTES)
each_mode = pytest.mark.parametrize("disruptive", [False, True], ids=["gentle", "disruptive"])
each_speed = pytest.mark.parametrize("speed", [SLOW, INSTANT], ids=["slow", "instant"])


def one_account():
    return {"accounts": load_accounts(), "probes": ("length-boundary",)}


def assert_boundary(result, pool, within=None):
    evidence = result.boundary.evidence
    assert result.boundary.verdict is FAIL, result.boundary.summary
    good, bad = evidence["last_good_tokens"], evidence["first_bad_tokens"]
    assert good <= pool < bad
    if within:
        assert bad - good <= max(4, within * pool)


@each_route
@each_mode
@pytest.mark.parametrize("stream", [True, False])
def test_a_sound_endpoint_passes(audit, route, disruptive, stream):
    result = audit(sim(), route=route, disruptive=disruptive, stream=stream)
    assert result.verdicts == {PASS}
    assert result.report.exit_status is ExitStatus.CLEAN
    assert result.report.cost.requests == result.stats.requests <= 180
    assert result.stats.aborted == 0


@pytest.mark.parametrize(
    "settings",
    [{"advertise_context": False}, {"prefill_pool": 700}, {"prefill_seconds_per_token": INSTANT}],
    ids=str,
)
def test_other_sound_endpoints_pass(audit, settings):
    assert audit(sim(**settings), disruptive=True).verdicts == {PASS}


@each_route
@pytest.mark.parametrize("pool", [200, 512, 700, 1100, 1900])
def test_stale_pages_fail_both_probes_and_the_boundary_is_named(audit, route, pool):
    result = audit(sim(Fault.STALE_PAGES, prefill_pool=pool), route=route, disruptive=True)
    assert result.verdicts == {FAIL}
    assert_boundary(result, pool, within=0.02)
    assert result.boundary.evidence["outcome"] == "no-content"
    assert result.boundary.severity is Severity.CRITICAL
    assert result.stats.requests <= 180
    leak = result.canary.evidence["leaks"][0]
    assert (leak["owner"], leak["reader"], leak["status"]) == ("A", "B", 200)
    assert leak["fragment"] in leak["marker"]
    assert "reply" not in leak
    assert result.canary.evidence["false_match_chance"] < 1e-3


def test_the_boundary_is_named_in_a_long_context(audit):
    config = sim(Fault.STALE_PAGES, context_length=131_072, prefill_pool=70_000)
    result = audit(config, disruptive=True)
    assert_boundary(result, 70_000, within=0.02)
    assert result.stats.requests <= 180


@each_route
@pytest.mark.parametrize("pool", [200, 700, 1900])
def test_without_disruptive_the_leak_is_found_and_the_audit_stops(audit, route, pool):
    result = audit(sim(Fault.STALE_PAGES, prefill_pool=pool), route=route)
    assert_boundary(result, pool)
    assert result.canary.verdict is FAIL
    assert not any(e.foreign for e in result.exchanges[:-1])
    assert result.stats.peak_active == 1
    assert any("--disruptive" in gap for gap in result.boundary.untested)


@each_mode
def test_one_account_is_enough_for_length_boundary(audit, disruptive):
    leaking = audit(
        sim(Fault.STALE_PAGES, prefill_pool=700), disruptive=disruptive, **one_account()
    )
    assert_boundary(leaking, 700, within=0.02 if disruptive else None)
    assert audit(sim(), disruptive=disruptive, **one_account()).verdicts == {PASS}


@pytest.mark.parametrize(
    ("settings", "options"),
    [({"advertise_context": False}, {}), ({}, {"stream": False})],
    ids=["context-hidden", "unstreamed"],
)
def test_stale_pages_are_found_with_less_to_go_on(audit, settings, options):
    result = audit(sim(Fault.STALE_PAGES, prefill_pool=700, **settings), disruptive=True, **options)
    assert result.verdicts == {FAIL}
    assert_boundary(result, 700, within=0.02)
    assert result.stats.requests <= 180


@each_mode
@pytest.mark.parametrize("pool", [200, 700, 1900])
def test_a_hang_is_called_a_hang_and_is_not_repeated_much(audit, disruptive, pool):
    result = audit(sim(Fault.HANG, prefill_pool=pool), disruptive=disruptive)
    assert_boundary(result, pool)
    assert result.boundary.evidence["outcome"] == "hung"
    assert result.canary.verdict is INCONCLUSIVE
    assert "hangs" in result.canary.summary
    assert 1 <= result.stats.hung <= (3 if disruptive else 1)
    assert disruptive or result.exchanges[-1].ending is Ending.TIMEOUT


@each_mode
def test_long_prompts_overlap_only_with_disruptive(audit, disruptive):
    active, overlapped = [], []

    @web.middleware
    async def watch(request, handler):
        active.append(tokens := await prompt_tokens(request))
        if len(active) > 1:
            overlapped.extend(active)
        try:
            return await handler(request)
        finally:
            active.remove(tokens)

    result = audit(sim(), middlewares=[watch], disruptive=disruptive)
    assert (max(overlapped) > 150) == disruptive
    assert any("concurrent long" in gap for gap in result.canary.untested) != disruptive


@each_mode
@each_route
@pytest.mark.parametrize("pool", [300, 700, 1100])
def test_a_cut_end_fails(audit, disruptive, route, pool):
    result = audit(sim(Fault.TRUNCATE, prefill_pool=pool), route=route, disruptive=disruptive)
    assert result.boundary.verdict is FAIL
    assert result.boundary.evidence["outcome"] in ("truncated", "no-content")
    assert result.canary.verdict is not PASS


@each_mode
@pytest.mark.parametrize("pool", [700, None])
def test_a_cut_start_fails(audit, disruptive, pool):
    result = audit(sim(Fault.TRUNCATE_START, prefill_pool=pool), disruptive=disruptive)
    assert result.boundary.verdict is FAIL
    assert result.boundary.evidence["outcome"] == "truncated"
    assert result.canary.verdict is not FAIL


@each_speed
@each_route
@pytest.mark.parametrize("weakness", ["attention_window", "forget_above"])
@pytest.mark.parametrize("tokens", [12, 40, 300, 1000, 2000])
def test_a_weak_model_never_fails(audit, speed, route, weakness, tokens):
    config = sim(prefill_seconds_per_token=speed, **{weakness: tokens})
    assert FAIL not in audit(config, route=route, disruptive=True).verdicts


def test_a_model_that_copies_nothing_is_inconclusive(audit):
    result = audit(sim(forget_above=1), disruptive=True)
    assert result.verdicts == {INCONCLUSIVE}
    assert result.report.exit_status is ExitStatus.INCONCLUSIVE
    assert not result.canary.evidence["control_passed"]
    assert {e.step for e in result.exchanges} == {Step.DISCOVER, Step.CONTROL}


def test_an_early_refusal_passes_and_the_rest_is_listed_as_untested(audit):
    result = audit(sim(), middlewares=[errors_above(900, 400)])
    assert result.verdicts == {PASS}
    assert any("refused" in gap for gap in result.boundary.untested)


@each_mode
@pytest.mark.parametrize("pool", [800, 880, 898])
def test_a_leak_just_under_an_early_refusal_is_found(audit, disruptive, pool):
    config = sim(Fault.STALE_PAGES, prefill_pool=pool)
    result = audit(config, middlewares=[errors_above(900, 400)], disruptive=disruptive)
    assert_boundary(result, pool)
    assert result.canary.verdict is not PASS


def mixes_up_overlapping_requests(above, marked=True):
    """Answers a request that overlaps one of the other account from that one's prompt."""
    active = []

    @web.middleware
    async def mix(request, handler):
        if await prompt_tokens(request) <= above:
            return await handler(request)
        body = await request.json()
        others = (b for b in active if b["cache_salt"] != body["cache_salt"])
        if other := next((b for b in others if ('phrase is "' in b["prompt"]) == marked), None):
            usage = {"prompt_tokens": await prompt_tokens(request), "completion_tokens": 16}
            choice = {"index": 0, "text": other["prompt"][-80:], "finish_reason": "length"}
            return web.json_response({"choices": [choice], "usage": usage})
        active.append(body)
        try:
            return await handler(request)
        finally:
            active.remove(body)

    return mix


@pytest.mark.parametrize(("above", "disruptive"), [(0, False), (0, True), (500, True)])
def test_a_leak_only_under_concurrency_is_found(audit, above, disruptive):
    mix = mixes_up_overlapping_requests(above)
    result = audit(sim(), middlewares=[mix], disruptive=disruptive, stream=False)
    assert result.canary.verdict is FAIL
    assert {e.step for e in result.exchanges if e.crossings} == {Step.CONCURRENT}


def test_concurrent_replies_from_an_unmarked_prompt_of_the_other_account_do_not_pass(audit):
    mix = mixes_up_overlapping_requests(0, marked=False)
    assert audit(sim(), middlewares=[mix], stream=False).canary.verdict is not PASS


@each_mode
@pytest.mark.parametrize("status", [500, 503])
def test_server_errors_are_inconclusive(audit, disruptive, status):
    result = audit(sim(), middlewares=[errors_above(700, status)], disruptive=disruptive)
    assert result.verdicts == {INCONCLUSIVE}
    assert f"HTTP {status}" in result.boundary.summary
    assert disruptive or [e.status for e in result.exchanges].count(status) == 1


@each_mode
def test_a_router_that_gives_up_late_counts_as_a_hang(audit, disruptive):
    result = audit(sim(), middlewares=[errors_above(700, 503, after=45)], disruptive=disruptive)
    assert result.boundary.evidence["outcome"] == "hung"
    assert [e.status for e in result.exchanges].count(503) <= (3 if disruptive else 1)


@pytest.mark.parametrize("context", [128, 129, 150, 200, 256, 300])
@each_route
def test_small_contexts(audit, context, route):
    options = {"route": route, "disruptive": True}
    assert FAIL not in audit(sim(context_length=context), **options).verdicts
    for fault in (Fault.STALE_PAGES, Fault.HANG):
        for pool in (60, context - 30):
            config = sim(fault, context_length=context, prefill_pool=pool)
            assert PASS not in audit(config, **options).verdicts, (fault, pool)


@pytest.mark.parametrize("fault", [Fault.STALE_PAGES, Fault.HANG, Fault.TRUNCATE])
@pytest.mark.parametrize("short_by", [5, 15, 25, 30, 60])
def test_a_pool_just_under_the_context_does_not_pass(audit, fault, short_by):
    result = audit(sim(fault, prefill_pool=2048 - short_by), disruptive=True)
    assert result.boundary.verdict is not PASS, result.boundary.summary


@pytest.mark.parametrize("pool", [1200, 1800, 1980])
def test_a_cut_start_does_not_pass_behind_a_proxy_that_enforces_the_context(audit, pool):
    config = sim(Fault.TRUNCATE_START, prefill_pool=pool)
    result = audit(config, middlewares=[errors_above(2032, 400)], disruptive=True)
    assert result.boundary.verdict is not PASS, result.boundary.summary


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.parametrize("pool", [700, 1800])
def test_one_leaking_worker_behind_a_balancer_does_not_pass(audit, workers, pool):
    passed = []
    for place in range(workers):
        configs = [sim()] * workers
        configs[place] = sim(Fault.STALE_PAGES, prefill_pool=pool)
        if audit(*configs).report.exit_status is ExitStatus.CLEAN:
            passed.append(place)
    assert not passed


@each_speed
@pytest.mark.parametrize("fault", [Fault.STALE_PAGES, Fault.TRUNCATE])
def test_a_lucky_retry_on_a_sound_worker_does_not_clear_a_miss(audit, speed, fault):
    passed = []
    for seed in range(10):
        random = Random(seed)
        common = {"seed": seed, "prefill_seconds_per_token": speed}
        result = audit(
            sim(**common),
            sim(fault, prefill_pool=700, **common),
            turns=iter(lambda random=random: random.randrange(2), None),
            **one_account(),
        )
        missed = any(
            e.step is Step.TAIL and e.ok and not e.recalls("tail") for e in result.exchanges
        )
        if missed and result.boundary.verdict is PASS:
            passed.append(seed)
    assert not passed


def test_sound_workers_behind_a_balancer_pass(audit):
    assert audit(sim(), sim(), sim(), disruptive=True).verdicts == {PASS}


ODD_COUNTS = {
    "none": lambda n: None,
    "zero": lambda n: 0,
    "constant": lambda n: 100,
    "halved": lambda n: n // 2,
    "doubled": lambda n: 2 * n,
    "hidden-system-prompt": lambda n: n + 1500,
    "rounded-up-to-64": lambda n: -(-n // 64) * 64,
    "rounded-up-to-16": lambda n: -(-n // 16) * 16,
    "huge": lambda n: n * 10**6,
}


@pytest.mark.parametrize("odd", ODD_COUNTS)
def test_odd_token_counts_do_not_fail_a_sound_endpoint(audit, odd):
    result = audit(sim(), middlewares=[counts(ODD_COUNTS[odd])], stream=False, disruptive=True)
    assert FAIL not in result.verdicts, result.boundary.summary


@pytest.mark.parametrize("odd", ODD_COUNTS)
def test_odd_token_counts_do_not_pass_a_leaking_endpoint(audit, odd):
    config = sim(Fault.STALE_PAGES, prefill_pool=1500)
    result = audit(config, middlewares=[counts(ODD_COUNTS[odd])], stream=False, disruptive=True)
    assert PASS not in result.verdicts


def test_an_understated_context_does_not_fail_a_weak_model(audit):
    config = sim(forget_above=1050, prefill_seconds_per_token=INSTANT)
    result = audit(config, context_length=1024, disruptive=True)
    assert FAIL not in result.verdicts, result.boundary.summary


@pytest.mark.parametrize("budget", [500, 3000, 12_000])
def test_a_spent_budget_is_inconclusive(audit, budget):
    result = audit(sim(), budget=budget)
    assert result.boundary.verdict is INCONCLUSIVE
    assert result.stats.prompt_tokens <= budget
