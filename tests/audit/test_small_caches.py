"""`prefix-sharing` on a cache that holds one long prompt, so that a trial's fresh one evicts it."""

import pytest

from kvfence.audit.records import Step
from kvfence.findings import Verdict
from kvfence.sim import Fault
from tests.audit.harness import jitter, sim

ID = "prefix-sharing"
# Only the longer of the two sizes that fit this context is cached.
SIZES = {"context_length": 896, "smallest_prefix": 300}


def rewarmed(result):
    return any(exchange.step is Step.REWARM for exchange in result.exchanges)


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_an_eviction_is_not_taken_for_a_balancer(audit, seed, counts):
    small = sim(seed=seed, prefill_pool=1024, report_cached_tokens=counts, **SIZES)
    result = audit(small, probes=(ID,), middlewares=[jitter(0.01, seed)])
    finding = result.finding(ID)
    assert (finding.verdict, finding.evidence["warming_requests"]) == (Verdict.PASS, 1)
    assert rewarmed(result)


@pytest.mark.parametrize("seed", range(3))
def test_uncounted_sharing_is_found_there(audit, seed):
    small = sim(Fault.HIDDEN_HITS, seed=seed, prefill_pool=1024, **SIZES)
    result = audit(small, probes=(ID,), middlewares=[jitter(0.01, seed)])
    assert result.finding(ID).verdict is Verdict.FAIL


@pytest.mark.parametrize("workers", [1, 2])
def test_a_roomy_cache_is_not_warmed_again(audit, workers):
    result = audit(*(sim(seed=n, **SIZES) for n in range(workers)), probes=(ID,))
    assert (result.finding(ID).verdict, rewarmed(result)) == (Verdict.PASS, False)
