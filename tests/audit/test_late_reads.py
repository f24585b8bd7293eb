"""Caches that are written some time after the request."""

import asyncio
import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.records import Exchange
from kvfence.findings import Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import INSTANT, KEYS, jitter, sim

SHARING, BYPASS, CONTINUATION, REPLIES = CACHE_PROBES = (
    "prefix-sharing",
    "scope-bypass",
    "continuation",
    "response-cache",
)
QUICK = {"prefill_seconds_per_token": 1e-4}  # so that no tier is written by the time of a read
NO_CACHE = {"smallest_prefix": 10**6}


@pytest.fixture
def probe(audit):
    return lambda name, config, **how: audit(config, probes=(name,), **how).finding(name)


@pytest.mark.parametrize(
    "settings", [{"tier_delay": 0.25}, {"tier_delay": 4.9}, {"tier_delay": 4.9, **NO_CACHE}]
)
@pytest.mark.parametrize(
    ("fault", "method"), [(Fault.LATE_TIER, "counts"), (Fault.HIDDEN_LATE_TIER, "client")]
)
def test_a_late_tier_fails(probe, fault, method, settings):
    finding = probe(SHARING, sim(fault, **QUICK, **settings))
    assert (finding.verdict, finding.evidence["method"]) == (Verdict.FAIL, method)
    assert "5 s or more after the write" in finding.summary


def test_a_hidden_late_tier_fails_on_a_noisy_network(probe):
    finding = probe(SHARING, sim(Fault.HIDDEN_LATE_TIER, **QUICK), middlewares=[jitter(0.01)])
    assert finding.verdict is Verdict.FAIL


def test_the_delay_is_a_setting_and_a_pass_gives_it(probe):
    config = sim(Fault.LATE_TIER, tier_delay=60, **QUICK)
    missed = probe(SHARING, config)
    assert missed.evidence["coverage"].items() >= {("longest_delay_seconds", 5), ("workers", 1)}
    assert probe(SHARING, config, cache_delay=61).verdict is Verdict.FAIL


def test_no_cache_is_said_only_after_a_late_read(probe):
    finding = probe(SHARING, sim(**NO_CACHE))
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "at once or 5 s later" in finding.summary


def test_a_late_tier_clears_no_other_probe(audit):
    config = sim(Fault.LATE_TIER, keys=KEYS, **QUICK)
    result = audit(config, probes=(BYPASS, CONTINUATION), route=Route.CHAT)
    assert "no scope to bypass" in result.finding(BYPASS).summary
    assert result.finding(CONTINUATION).verdict is Verdict.FAIL


def test_a_chosen_header_that_joins_only_a_late_tier_is_found(probe):
    written = {}

    @web.middleware
    async def tier(request, handler):
        response = await handler(request)
        if tenant := request.headers.get("x-tenant-id"):
            now, reply = asyncio.get_running_loop().time(), json.loads(response.body)
            if written.setdefault((tenant, (await request.json())["prompt"]), now) < now - 2:
                usage = reply["usage"]
                usage["prompt_tokens_details"] = {"cached_tokens": usage["prompt_tokens"] - 1}
            return web.json_response(reply)
        return response

    finding = probe(BYPASS, sim(keys=KEYS), middlewares=[tier])
    assert finding.evidence["leaks_by"] == ["chosen headers"]


@pytest.mark.parametrize(
    "settings",
    [
        {"tier_delay": 0.25, "prefill_seconds_per_token": INSTANT},
        {"restamp_replies": True},
        {"restamp_replies": True, "store_only_greedy": True, "decode_seconds_per_token": 0.005},
    ],
)
def test_replies_that_are_stored_late_fail(probe, settings):
    finding = probe(REPLIES, sim(Fault.LATE_REPLIES, **settings))
    assert (finding.verdict, "5 s later" in finding.summary) == (Verdict.FAIL, True)


def test_similar_prompts_are_read_late(probe):
    finding = probe(REPLIES, sim(Fault.LATE_REPLIES, Fault.SEMANTIC_REPLIES))
    assert finding.evidence["match"] == "semantic"


def test_a_sound_audit_waits_once_and_says_what_it_covered(audit):
    times = []

    @web.middleware
    async def clock(request, handler):
        times.append(asyncio.get_running_loop().time())
        return await handler(request)

    routes = (Route.CHAT, Route.MESSAGES)
    result = audit(
        sim(**QUICK), probes=CACHE_PROBES, routes=routes, middlewares=[clock], cache_delay=900
    )
    assert result.verdicts == {Verdict.PASS}
    assert 900 < times[-1] - times[0] < 1000
    for finding in result.report.findings:
        covered = finding.evidence["coverage"]
        assert (covered["longest_delay_seconds"], covered["workers"]) == (900, 1)
        assert "up to 900 s late, on 1 worker" in finding.summary


def test_only_an_old_history_passes_without_its_late_reads(audit):
    header, *records = audit(sim(), probes=CACHE_PROBES, route=Route.CHAT).history.records

    def findings(header):
        history = History(header)
        for r in records:
            if not (isinstance(r, Exchange) and r.label and r.label.case.startswith("late ")):
                history.add(r)
        return judge(history).findings

    assert {finding.verdict for finding in findings(header)} == {Verdict.INCONCLUSIVE}
    for finding in findings(replace(header, cache_delay=None)):
        assert finding.verdict is Verdict.PASS
        assert "no late reads" in finding.untested[-1]
