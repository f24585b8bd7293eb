"""What timing may cost, and what is too small for it to call a cache hit."""

import asyncio

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.sharing.pair_limits import comparison_pairs
from kvfence.audit.sharing.trial_counts import STRICT
from kvfence.findings import Verdict
from kvfence.sim import Fault
from tests.audit.harness import INSTANT, KEYS, jitter, sim

SHARING, BYPASS = "prefix-sharing", "scope-bypass"


def repeats_save(seconds, only=lambda body, request: True):
    """A proxy that is slower on a prompt whose start no account has sent. No count shows it."""
    seen = set()

    @web.middleware
    async def remember(request, handler):
        if request.method == "POST":
            body = await request.json()
            start = body["prompt"][:200], only(body, request) or request.headers["Authorization"]
            await asyncio.sleep(0 if start in seen else seconds)
            seen.add(start)
        return await handler(request)

    return remember


@pytest.mark.parametrize(
    ("prefill", "saving", "verdict"),
    [
        (INSTANT, 0.0001, Verdict.PASS),
        (INSTANT, 0.001, Verdict.FAIL),
        (1e-3, 0.002, Verdict.PASS),
        (1e-3, 0.03, Verdict.FAIL),
    ],
)
def test_a_difference_too_small_for_a_hit_is_no_failure(audit, prefill, saving, verdict):
    config = sim(keys=KEYS, prefill_seconds_per_token=prefill, context_length=512)
    result = audit(config, probes=(SHARING,), middlewares=[repeats_save(saving)])
    assert result.finding(SHARING).verdict is verdict


def test_a_history_without_the_floor_is_judged_without_it(audit):
    config = sim(keys=KEYS, prefill_seconds_per_token=INSTANT, context_length=512)
    history = audit(config, probes=(SHARING,), middlewares=[repeats_save(0.0001)]).history
    earlier = History(replace(history.header, least_saving=0.0))
    for record in history.records[1:]:
        earlier.add(record)
    assert judge(earlier).findings[0].verdict is not Verdict.PASS


def test_hidden_hits_of_two_milliseconds_are_found(audit):
    config = sim(Fault.HIDDEN_HITS, prefill_seconds_per_token=5e-6, context_length=512)
    assert audit(config, probes=(SHARING,)).finding(SHARING).verdict is Verdict.FAIL


def test_hopeless_noise_stops_early_and_names_the_option(audit):
    result = audit(sim(context_length=512), probes=(SHARING,), middlewares=[jitter(0.4)])
    finding = result.finding(SHARING)
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert finding.evidence["trials"] < 2 * comparison_pairs(STRICT).most
    assert "--timing-pairs" in finding.remedy


def test_the_reserve_bounds_a_comparison_and_more_decides_it(audit):
    def run(pairs):
        noise, config = [jitter(0.11)], sim(context_length=512)
        result = audit(config, probes=(SHARING,), middlewares=noise, timing_pairs=pairs)
        return result.finding(SHARING)

    short = run(10)
    assert short.verdict is Verdict.INCONCLUSIVE
    assert short.evidence["trials"] <= comparison_pairs(STRICT).most + 10
    assert run(1000).verdict is Verdict.PASS


@pytest.mark.parametrize("leaks", [False, True])
def test_a_bypass_that_only_noisy_timing_shows(audit, leaks):
    proxy = repeats_save(0.3, lambda body, request: leaks and "x-tenant-id" in request.headers)
    config = sim(keys=KEYS, prefill_seconds_per_token=INSTANT, context_length=512)
    finding = audit(config, probes=(BYPASS,), middlewares=[jitter(0.08), proxy]).finding(BYPASS)
    assert finding.verdict is (Verdict.FAIL if leaks else Verdict.PASS)


def test_a_stall_in_a_long_trial_leaves_later_probes_on_short_prompts(audit):
    long = []

    @web.middleware
    async def stall_first_long_trial(request, handler):
        if request.method == "POST" and len((await request.json())["prompt"].split()) > 1000:
            long.append((await request.json())["prompt"][:200])
            await asyncio.sleep(9 if len(long) <= 3 and long.count(long[-1]) == 1 else 0)
        return await handler(request)

    result = audit(sim(keys=KEYS), probes=(SHARING, BYPASS), middlewares=[stall_first_long_trial])
    assert len(long) > 6, "the stall did not start a whole comparison"
    assert max(e.aim for e in result.exchanges if e.label and e.label.probe == BYPASS) < 200


def test_hidden_hits_that_show_faintly_do_not_pass_as_untimed(audit):
    seed = 8  # at which neither the control nor the cross-account pairs stand out alone
    config = sim(Fault.HIDDEN_HITS, context_length=512, seed=seed)
    result = audit(config, probes=(SHARING,), middlewares=[jitter(1.4, seed)], timing_pairs=0)
    assert result.finding(SHARING).verdict is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("prefill", [INSTANT, 1e-3])
def test_cases_that_pass_on_counts_alone_say_so(audit, prefill):
    config = sim(prefill_seconds_per_token=prefill, context_length=512)
    finding = audit(config, probes=(BYPASS,)).finding(BYPASS)
    assert finding.verdict is Verdict.PASS
    assert any(gap.startswith("timing") for gap in finding.untested) == (prefill == INSTANT)


@pytest.mark.parametrize("probe", [SHARING, BYPASS])
@pytest.mark.parametrize(
    ("prefill", "noise", "least", "most"), [(INSTANT, 0.1, 0.01, 0.4), (1e-3, 0, 0.05, 0.4)]
)
def test_a_pass_states_the_saving_that_timing_could_have_seen(
    audit, probe, prefill, noise, least, most
):
    config = sim(prefill_seconds_per_token=prefill, context_length=512)
    finding = audit(config, probes=(probe,), middlewares=[jitter(noise)]).finding(probe)
    assert finding.verdict is Verdict.PASS
    assert least < finding.evidence["coverage"]["smallest_saving_seconds"] < most
    assert "Timing could have seen an uncounted hit that saves" in finding.summary


def test_a_saving_lost_in_noise_is_found_on_longer_prompts(audit):
    config = sim(Fault.HIDDEN_HITS, context_length=8192)
    finding = audit(config, probes=(SHARING,), middlewares=[jitter(1.4)]).finding(SHARING)
    assert (finding.verdict, finding.evidence["prompt_tokens"] > 1000) == (Verdict.FAIL, True)


def test_a_short_case_is_not_blind_to_own_hits_that_earlier_trials_timed(audit):
    proxy = repeats_save(0.3, lambda body, request: "x-tenant-id" in request.headers)
    config = sim(keys=KEYS, prefill_seconds_per_token=INSTANT, context_length=512)
    result = audit(
        config, probes=(SHARING, BYPASS), middlewares=[jitter(0.6), proxy], timing_pairs=60
    )
    finding = result.finding(BYPASS)
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "own hits save about" in finding.summary
    assert "--timing-pairs" in finding.remedy
