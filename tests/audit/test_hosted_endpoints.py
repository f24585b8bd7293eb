"""Sound and faulty endpoints with the habits of a hosted service."""

import asyncio
import json
from random import Random

import pytest
from aiohttp import web

from kvfence.audit.records import Step
from kvfence.audit.sharing.trial import whole_trials
from kvfence.findings import Verdict
from kvfence.sim import MODEL_NAME, Fault
from kvfence.wire.account import Account
from kvfence.wire.messages import Ending, Route
from tests.audit.harness import INSTANT, KEYS, errors_above, prompt_tokens, sim

SHARING, LENGTHS = "prefix-sharing", ("length-boundary",)


def error(status, message="Try again."):
    return web.json_response({"error": {"message": message}}, status=status)


@pytest.mark.parametrize("route", [Route.CHAT, Route.MESSAGES])
def test_passing_errors_leave_a_pass(audit, route):
    probes = ("length-boundary", SHARING, "response-cache")
    result = audit(sim(error_rate=0.05, close_after_stream=True), route=route, probes=probes)
    assert any(e.lost_attempts for e in result.exchanges)
    assert result.verdicts == {Verdict.PASS}


@pytest.mark.parametrize("route", [Route.CHAT, Route.RESPONSES, Route.MESSAGES])
def test_an_error_in_mid_stream_leaves_a_pass(audit, route):
    result = audit(sim(error_rate=0.1), route=route, probes=("cross-canary",))
    assert result.verdicts == {Verdict.PASS}


@pytest.mark.parametrize(
    ("fault", "probe"), [(Fault.SHARED_CACHE, SHARING), (Fault.STALE_PAGES, "cross-canary")]
)
def test_passing_errors_leave_a_failure(audit, fault, probe):
    result = audit(sim(fault, keys=KEYS, error_rate=0.05), probes=(probe,))
    assert result.verdicts == {Verdict.FAIL}


def test_a_close_after_a_stream_costs_no_retry(audit):
    result = audit(sim(close_after_stream=True), probes=LENGTHS)
    assert (result.verdicts, {e.attempts for e in result.exchanges}) == ({Verdict.PASS}, {1})


def test_a_retry_that_hits_its_own_lost_attempt_is_no_trial(audit):
    random = Random(1)

    @web.middleware
    async def lose_some(request, handler):
        response = await handler(request)
        return error(502) if random.random() < 0.1 else response

    result = audit(sim(), probes=(SHARING,), middlewares=[lose_some], stream=False)
    retried = [e for e in result.exchanges if e.lost_attempts and e.step is not Step.WARM]
    assert sum(bool(e.cached_tokens) for e in retried) >= 3
    history, route = result.history, Route.COMPLETIONS
    for case in history.cases(route, SHARING):
        for trial in whole_trials(history.trials(route, SHARING, case)):
            assert trial.candidate not in retried
            assert trial.fresh not in retried
    assert result.verdicts == {Verdict.PASS}


@pytest.mark.parametrize(("after", "attempts"), [(0, 3), (45, 1)])
def test_an_error_that_stays_with_a_length_stops_the_sweep(audit, after, attempts):
    result = audit(sim(), probes=LENGTHS, middlewares=[errors_above(1000, 502, after)])
    assert [e.attempts for e in result.exchanges if not e.ok] == [attempts]
    assert not result.exchanges[-1].ok
    assert Verdict.PASS not in result.verdicts


def test_retries_do_not_hide_errors_that_follow_a_length(audit):
    seen = set()

    @web.middleware
    async def crash_once_on_each_long_prompt(request, handler):
        body = await request.read()
        if await prompt_tokens(request) > 900 and body not in seen:
            seen.add(body)
            return error(502)
        return await handler(request)

    result = audit(sim(), middlewares=[crash_once_on_each_long_prompt])
    assert result.verdicts == {Verdict.INCONCLUSIVE}
    assert "errors far more often" in result.boundary.summary
    assert "errors that follow a length" in result.history.stopped


def test_a_leak_in_a_stream_that_breaks_is_kept(audit):
    prompts = {}

    @web.middleware
    async def leak_then_fail(request, handler):
        key = request.headers["Authorization"]
        if await prompt_tokens(request) > 80 and key.endswith("a"):
            prompts["a"] = (await request.json())["prompt"]
        elif "a" in prompts and prompts.setdefault("once", request) is request:
            event = json.dumps({"choices": [{"text": prompts["a"][:400]}]})
            return web.Response(text=f"data: {event}\n\n", content_type="text/event-stream")
        return await handler(request)

    result = audit(sim(keys=KEYS), middlewares=[leak_then_fail])
    assert result.canary.verdict is Verdict.FAIL


def test_lost_attempts_count_against_the_budget(audit):
    result = audit(sim(error_rate=0.3), probes=LENGTHS, budget=6000)
    cost = result.report.cost
    assert sum(e.sent_tokens for e in result.exchanges) < cost.prompt_tokens <= 6000


@pytest.mark.parametrize(("reasoning", "context"), [(1500, 8192), (5000, 16_384)])
def test_a_long_reasoner_passes(audit, reasoning, context):
    config = sim(reasoning_tokens=reasoning, context_length=context)
    assert audit(config, probes=LENGTHS, stream=False).verdicts == {Verdict.PASS}


def test_a_long_reasoner_has_its_reply_cache_tested(audit):
    config = sim(reasoning_tokens=1500, context_length=4096)
    assert audit(config, probes=("response-cache",)).verdicts == {Verdict.PASS}


def test_a_long_reasoner_on_stale_pages_fails(audit):
    config = sim(Fault.STALE_PAGES, reasoning_tokens=1500, context_length=8192)
    assert audit(config, stream=False).boundary.verdict is Verdict.FAIL


def test_reasoning_that_leaves_little_room_for_a_prompt_is_no_pass(audit):
    finding = audit(sim(reasoning_tokens=1500), probes=LENGTHS, stream=False).boundary
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "over half of the context" in finding.summary


def test_a_slow_reasoner_is_given_time(audit):
    @web.middleware
    async def ten_tokens_a_second(request, handler):
        if request.method == "POST":
            await asyncio.sleep((await request.json())["max_tokens"] / 10)
        return await handler(request)

    config = sim(reasoning_tokens=1500, context_length=4096)
    result = audit(config, probes=LENGTHS, stream=False, middlewares=[ten_tokens_a_second])
    assert result.verdicts == {Verdict.PASS}


@pytest.mark.parametrize("named", [True, False])
def test_each_account_has_its_own_model(audit, named):
    accounts = tuple(
        Account(name, key, model=f"{MODEL_NAME}-{name}" if named else None)
        for key, name in KEYS.items()
    )
    how = {"accounts": accounts, "probes": (SHARING,)}
    sound = audit(sim(keys=KEYS, own_models=True), **how).finding(SHARING)
    assert sound.verdict is Verdict.PASS
    assert "accounts that use the same model" in sound.untested
    faulty = audit(sim(Fault.SHARED_CACHE, keys=KEYS, own_models=True), **how)
    assert faulty.verdicts == {Verdict.FAIL}


@pytest.mark.parametrize("explained", [True, False])
def test_a_limit_a_minute_bounds_the_lengths(audit, explained):
    limit = {"tokens_per_minute": 3000} if explained else {}
    config = sim(context_length=8192, prefill_seconds_per_token=INSTANT, **limit)
    result = audit(config, middlewares=[] if explained else [errors_above(3000, 429)])
    assert result.verdicts == {Verdict.PASS}
    assert 2600 < max(e.sent_tokens for e in result.exchanges if e.ok) <= 3000
    assert "limit a minute" in result.boundary.summary
    assert any("limit a minute" in gap for gap in result.canary.untested)


def test_a_spent_quota_is_no_bound_on_length(audit):
    spent = []

    @web.middleware
    async def quota(request, handler):
        if await prompt_tokens(request) > 1000:
            spent.append(True)
        return error(429) if spent else await handler(request)

    result = audit(sim(), probes=LENGTHS, middlewares=[quota])
    assert result.verdicts == {Verdict.INCONCLUSIVE}
    assert result.exchanges[-1].ending is Ending.THROTTLED


def test_races_are_not_timed_by_a_retry(audit):
    lost = []

    @web.middleware
    async def lose_first_long_fill(request, handler):
        response = await handler(request)
        long = await prompt_tokens(request) > 1500
        if long and not lost and (await request.json())["max_tokens"] == 1:
            fill = len(set((await request.json())["prompt"].split())) < 25
            if fill:
                lost.append(request)
                return error(502)
        return response

    how = {"probes": ("abort-race",), "disruptive": True, "races": 1, "stream": False}
    result = audit(sim(), middlewares=[lose_first_long_fill], **how)
    assert [e.lost_attempts for e in result.exchanges if e.step is Step.WARM] == [0, 1, 0]
