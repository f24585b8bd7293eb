"""The plan, the ceiling, and how the probes share it."""

from itertools import product

import pytest

from kvfence.audit.budget import Budget, Usage
from kvfence.audit.ceiling import TRIAL_PROBES, ceiling
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import expected, plan
from kvfence.findings import Verdict
from kvfence.sim import Fault, SimConfig
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.audit.harness import DEFAULT_DEPTH, KEYS, SHALLOW, jitter, sim

SHARING, REPLIES = "prefix-sharing", "response-cache"


def options(**settings):
    accounts = tuple(Account(name, key) for key, name in KEYS.items())
    return AuditOptions(Endpoint.parse("http://127.0.0.1"), accounts, **settings)


def most(context=2048, **settings):
    return ceiling(options(**settings), [Route.COMPLETIONS], context).limit


def tokens(result):
    return result.report.cost.prompt_tokens + result.report.cost.completion_tokens


@pytest.mark.parametrize(
    ("counts", "settings"),
    [(True, DEFAULT_DEPTH), (False, {**SHALLOW, "disruptive": True})],
    ids=["the README's audit", "disruptive, with no counts"],
)
def test_a_quiet_endpoint_costs_about_what_is_expected(audit, monkeypatch, counts, settings):
    """Counts bear only on cache trials, and `--disruptive` only on the rest.

    So a bound on both parts of each route, in these two runs, holds for the other two mixes.
    """
    monkeypatch.setattr("tests.audit.harness.MAX_REQUESTS", 10_000)  # for five routes
    config = SimConfig(keys=KEYS, report_cached_tokens=counts)
    result = audit(config, routes=(), probes=(), **settings)
    assert result.verdicts <= {Verdict.PASS, Verdict.SKIPPED}
    for route, trials in product(Route, (True, False)):
        if not (trials or route.generates):
            continue  # only discovery's one request
        stages = plan(options(**settings), [route], config.context_length)
        usual = expected(s for s in stages if (s.probe in TRIAL_PROBES) == trials)
        sent = [
            e
            for e in result.exchanges
            if e.route is route and bool(e.label and e.label.probe in TRIAL_PROBES) == trials
        ]
        spent = sum(e.sent_tokens + (e.completion_tokens or 0) for e in sent)
        assert 1 / 1.5 <= len(sent) / usual.requests <= 1.5, (route, trials)
        assert 1 / 1.5 <= spent / usual.tokens <= 1.5, (route, trials)


def test_eight_workers_are_audited_under_the_ceiling(audit):
    workers = [SimConfig(keys=KEYS, seed=seed, report_cached_tokens=False) for seed in range(8)]
    result = audit(*workers, probes=(SHARING,), workers=8)
    assert result.finding(SHARING).verdict is Verdict.PASS
    assert result.finding(SHARING).evidence["warming_requests"] == 8


@pytest.mark.parametrize(
    ("settings", "context", "cause"),
    [
        ({}, 2048, "--timing-pairs"),
        ({"workers": 24}, 2048, "--workers"),
        ({"probes": ("cross-canary",)}, 2048, "reasons"),
        ({"probes": ("length-boundary",), "disruptive": True}, 2**16, "fault"),
        ({}, None, "--context-length"),
        ({}, 2**20, "margin"),
        ({"budget": 5}, 2048, "--budget"),
    ],
)
def test_the_ceiling_names_what_sets_it(settings, context, cause):
    assert cause in ceiling(options(**settings), [Route.CHAT], context).cause


def test_the_ceiling_follows_what_the_probes_may_spend():
    assert most(timing_pairs=0).tokens < most().tokens < most(timing_pairs=1000).tokens
    usual = expected(plan(options(), [Route.COMPLETIONS], 2**20))
    assert most(2**20).tokens / usual.tokens == pytest.approx(1.5, abs=0.01)


def test_a_run_with_no_budget_stops_at_the_ceiling(audit):
    # It was told of one worker and no noise, and each trial takes 27 requests behind these.
    settings = {"probes": (SHARING,), "workers": 1, "timing_pairs": 0}
    result = audit(*(SimConfig(keys=KEYS, seed=seed) for seed in range(8)), **settings)
    assert tokens(result) <= most(**settings).tokens
    assert result.verdicts == {Verdict.INCONCLUSIVE}
    assert f"--probe {SHARING} --route completions and a --budget" in result.history.stopped


def test_a_probe_that_chases_timing_leaves_the_next_its_share(audit):
    probes = (SHARING, REPLIES)
    budget = 40_000
    config = sim(Fault.SEMANTIC_REPLIES, report_cached_tokens=False, smallest_prefix=10**6)
    result = audit(config, probes=probes, middlewares=[jitter(2.0)], budget=budget)
    assert result.finding(SHARING).verdict is not Verdict.PASS
    assert result.finding(REPLIES).verdict is Verdict.FAIL
    assert SHARING in result.history.stopped
    assert REPLIES not in result.history.stopped
    assert tokens(result) <= budget


@pytest.mark.parametrize(
    ("spent", "limit"),
    [
        (Usage(50, 900, 590), None),
        (Usage(99, 900, 590), "100 requests"),
        (Usage(50, 991, 590), "1,000 tokens"),
        (Usage(50, 900, 601), "10 minutes"),
    ],
)
def test_each_limit_holds(spent, limit):
    assert Budget(Usage(100, 1000, 600)).over_ceiling(spent, Usage(1, 10)) == limit


def test_a_higher_budget_raises_every_limit_and_a_lower_only_the_tokens():
    usual = most()
    assert most(budget=100) == Usage(usual.requests, 100, usual.seconds)
    raised = most(budget=round(2 * usual.tokens))
    assert (raised.requests, raised.seconds) == pytest.approx(
        (2 * usual.requests, 2 * usual.seconds), rel=0.01
    )
