"""Many seeded audits: no false failure and no false pass."""

from random import Random

from kvfence.findings import Verdict
from kvfence.sim import Fault
from tests.audit.harness import INSTANT, ROUTES, SLOW, sim

RUNS = 50  # benchmarks.audit_faults has the long runs
CONTEXT = 1024


def verdicts(audit, seed, *faults, **settings):
    speed = (SLOW, INSTANT)[seed // 2 % 2]
    config = sim(
        *faults, seed=seed, context_length=CONTEXT, prefill_seconds_per_token=speed, **settings
    )
    return audit(config, route=ROUTES[seed % 2], disruptive=True).verdicts


def test_the_sound_simulator_always_passes(audit):
    assert [seed for seed in range(RUNS) if verdicts(audit, seed) != {Verdict.PASS}] == []


def test_the_stale_page_simulator_never_passes(audit):
    pools = {seed: Random(seed).randrange(128, CONTEXT - 32) for seed in range(RUNS)}
    found = {
        seed: verdicts(audit, seed, Fault.STALE_PAGES, prefill_pool=pool)
        for seed, pool in pools.items()
    }
    assert [seed for seed in found if Verdict.PASS in found[seed]] == []
    assert [seed for seed in found if Verdict.FAIL not in found[seed]] == []
