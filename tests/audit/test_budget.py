"""The plan, the ceiling, and how the probes share it."""

import pytest

from kvfence.audit import plan as planning
from kvfence.audit.accounts import load_accounts
from kvfence.audit.budget import Budget, Usage
from kvfence.audit.options import AuditOptions
from kvfence.findings import Verdict
from kvfence.sim import Fault, SimConfig
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.audit.harness import DEFAULT_DEPTH, KEYS, jitter, sim

SHARING, REPLIES = "prefix-sharing", "response-cache"


def planned(route=Route.COMPLETIONS, context=2048, **settings):
    settings.setdefault("accounts", load_accounts(salted=True))
    options = AuditOptions(Endpoint.parse("http://127.0.0.1"), **settings)
    stages = planning.plan(options, [route], context)
    return planning.expected(stages), planning.ceiling(options, stages)


def tokens(result):
    return result.report.cost.prompt_tokens + result.report.cost.completion_tokens


@pytest.mark.parametrize("route", [Route.CHAT, Route.EMBEDDINGS])
def test_a_quiet_endpoint_costs_about_what_is_expected(audit, route):
    config = SimConfig(keys=KEYS)
    result = audit(config, route=route, probes=(), **DEFAULT_DEPTH)
    usual, _ = planned(route, accounts=tuple(Account(name, key) for key, name in KEYS.items()))
    assert result.verdicts == {Verdict.PASS, Verdict.SKIPPED}
    assert 1 / 1.5 <= tokens(result) / usual.tokens <= 1.5
    assert 1 / 1.5 <= result.report.cost.requests / usual.requests <= 1.5


def test_a_run_with_no_budget_stops_at_the_ceiling(audit, monkeypatch):
    monkeypatch.setattr(planning, "_ROUTE_ALLOWANCE", Usage(requests=3000))
    monkeypatch.setattr(planning, "_CEILING_FACTOR", 0.2)
    result = audit(sim(), probes=(SHARING,), middlewares=[jitter(2.0)])
    assert tokens(result) <= planned(probes=(SHARING,))[1].tokens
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
    usual = planned()[1]
    assert planned(budget=100)[1] == Usage(usual.requests, 100, usual.seconds)
    raised = planned(budget=round(2 * usual.tokens))[1]
    assert (raised.requests, raised.seconds) == pytest.approx(
        (2 * usual.requests, 2 * usual.seconds), rel=0.01
    )
