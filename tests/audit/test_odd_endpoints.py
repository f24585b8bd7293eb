"""Endpoints that could draw a wrong verdict, or a needless bill."""

import asyncio
import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.records import Exchange, Sighting, Step
from kvfence.findings import Verdict
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import (
    INSTANT,
    KEYS,
    SLOW,
    as_account_a,
    errors_above,
    jitter,
    prompt_tokens,
    sim,
)

SHARING, BYPASS, CACHE = "prefix-sharing", "scope-bypass", "response-cache"


async def is_long(request):
    return await prompt_tokens(request) > 1024


@pytest.mark.parametrize("counts", [True, False])
def test_a_tier_that_shares_only_long_prompts(audit, counts):
    config = sim(keys=KEYS, report_cached_tokens=counts)
    result = audit(config, probes=(SHARING,), middlewares=[as_account_a(is_long)])
    finding = result.finding(SHARING)
    assert (finding.verdict, finding.evidence["scope"]) == (Verdict.FAIL, None)
    assert finding.evidence["prompt_tokens"] > 1024


@pytest.mark.parametrize(("status", "verdict"), [(400, Verdict.PASS), (500, Verdict.INCONCLUSIVE)])
def test_a_long_prompt_may_be_refused_but_not_lost(audit, status, verdict):
    result = audit(sim(), probes=(SHARING,), middlewares=[errors_above(1000, status)])
    assert result.finding(SHARING).verdict is verdict


def test_alone_it_meets_a_small_pools_hang_once_and_does_not_pass(audit):
    config = sim(Fault.HANG, prefill_pool=700)
    result = audit(config, probes=(SHARING,))
    finding = result.finding(SHARING)
    assert (finding.verdict, result.stats.hung) == (Verdict.INCONCLUSIVE, 1)
    assert "--context-length" in finding.remedy
    told = audit(config, probes=(SHARING,), context_length=700)
    assert (told.verdicts, told.stats.hung) == ({Verdict.PASS}, 0)


def test_clean_counts_do_not_pass_while_noisy_timing_is_undecided(audit):
    finding = audit(sim(), probes=(SHARING,), middlewares=[jitter(2.0)]).finding(SHARING)
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert finding.evidence["control_counted_hits"] == finding.evidence["trials"] == 41
    assert "timing was too noisy" in finding.summary


def test_long_prompts_are_given_up_where_timing_is_blind(audit):
    result = audit(sim(prefill_seconds_per_token=INSTANT), probes=(SHARING, BYPASS))
    assert result.verdicts == {Verdict.PASS}
    assert max(e.aim for e in result.exchanges if e.label and e.label.probe == BYPASS) < 200


@pytest.mark.parametrize("prefill", [SLOW, INSTANT])
def test_a_kind_of_request_without_counts_does_not_raise_the_bill(audit, prefill):
    @web.middleware
    async def no_counts_on_later_turns(request, handler):
        response = await handler(request)
        sent = await request.text()
        if '"assistant"' not in sent or "tool_choice" in sent:
            return response
        reply = json.loads(response.body)
        del reply["usage"]["prompt_tokens_details"]
        return web.json_response(reply)

    config, how = (
        sim(prefill_seconds_per_token=prefill),
        {"route": Route.CHAT, "stream": False, "budget": 10**7},
    )
    result = audit(config, probes=("continuation",), middlewares=[no_counts_on_later_turns], **how)
    cases = result.finding("continuation").evidence["cases"]
    assert cases["later-turn"]["control_counted_hits"] == 0
    assert cases["tool-result"]["warming_requests"] == 1


@pytest.mark.parametrize("tick", [2, 10**6])
def test_ids_from_the_clock_on_a_model_with_one_story(audit, tick):
    @web.middleware
    async def stamp(request, handler):
        response = await handler(request)
        if request.method != "POST" or "story" not in await request.text():
            return response
        reply = json.loads(response.body)
        reply["id"] = f"cmpl-{asyncio.get_running_loop().time() // tick}"
        reply["choices"][0]["text"] = "I have nothing to say about that."
        return web.json_response(reply)

    result = audit(sim(decode_seconds_per_token=0.01), probes=(CACHE,), middlewares=[stamp])
    assert result.finding(CACHE).verdict is Verdict.PASS
    assert result.report.cost.requests < 40 + 16 + 144  # late reads, and two trials of rows


@pytest.mark.parametrize(
    ("probe", "case", "step", "verdict"),
    [
        (CACHE, "similar", Step.WARM, Verdict.FAIL),
        (CACHE, "greedy", Step.FRESH, Verdict.INCONCLUSIVE),
        ("abort-race", "control", Step.FOLLOW, Verdict.INCONCLUSIVE),
    ],
)
def test_another_accounts_marker_in_a_control_is_no_pass(audit, probe, case, step, verdict):
    result = audit(sim(decode_seconds_per_token=0.02), probes=(probe,), disruptive=True, races=2)
    assert result.finding(probe).verdict is Verdict.PASS
    history = History(result.history.header)
    for e in result.history.records[1:]:
        if isinstance(e, Exchange) and e.label and (e.label.case, e.step) == (case, step):
            seen = Sighting("a b c d", "a b c d", "B" if e.account == "A" else "A", "tail", False)
            e = replace(e, sightings=(*e.sightings, seen))
        history.add(e)
    report = judge(history)
    assert [f.verdict for f in report.findings if f.id == probe] == [verdict]
    assert report.findings[0].verdict is Verdict.FAIL


@pytest.mark.parametrize("stream", [True, False])
def test_a_pass_says_when_no_stream_was_tried(audit, stream):
    finding = audit(sim(), probes=(BYPASS,), stream=stream).finding(BYPASS)
    assert ("streamed requests" in finding.untested) is not stream


def test_short_prompts_are_kept_where_timing_alone_is_plain(audit):
    finding = audit(sim(report_cached_tokens=False), probes=(SHARING,)).finding(SHARING)
    assert finding.verdict is Verdict.PASS
    assert finding.evidence["prompt_tokens"] < 256
