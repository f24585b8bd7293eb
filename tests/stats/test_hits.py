"""The audit and the gateway's proof draw the line between a hit and chance at the same count."""

from types import SimpleNamespace

import pytest

from kvfence.audit.records import Exchange, Step
from kvfence.audit.sharing.trial_counts import QUICK, TrialCase, TrialCounts
from kvfence.gateway.proof.samples import Arm, Sample, Samples
from kvfence.stats.hits import BIAS_SECONDS
from kvfence.wire.messages import Ending, Route

TEMPLATE, WORDS = 40, 176
BOUNDARY = [(0, False), (7, False), (8, True), (15, True), (16, True)]


def trial(beyond):
    return [
        Exchange(
            id=0,
            route=Route.CHAT,
            account="A",
            step=step,
            ending=Ending.OK,
            estimated_tokens=TEMPLATE + WORDS,
            aim=WORDS,
            cached_tokens=TEMPLATE + (beyond if step is Step.REPLAY else 0),
            seconds=0.1,
        )
        for step in (Step.WARM, Step.REPLAY, Step.FRESH)
    ]


def audit(own, cross):
    """Twenty rounds whose counts pass the template by so many tokens, and whose times are equal."""
    history = SimpleNamespace(
        header=SimpleNamespace(
            alpha=1e-8, routes=[Route.CHAT], least_saving=BIAS_SECONDS, timing_rules=1
        ),
        trials=lambda route, probe, case: [trial(own if case == "own" else cross)] * 20,
    )
    return TrialCounts(history, Route.CHAT, TrialCase("p", "cross", ("p", "own"), QUICK, 1))


@pytest.mark.parametrize(("beyond", "hit"), BOUNDARY)
def test_the_audit_fails_from_eight_shared_tokens(beyond, hit):
    counts = audit(own=WORDS, cross=beyond)
    assert (counts.shared_by, counts.isolated) == (("counts", False) if hit else (None, True))


@pytest.mark.parametrize(("beyond", "hit"), BOUNDARY)
def test_the_proof_suspects_a_leak_from_eight_shared_tokens(beyond, hit):
    samples = Samples(WORDS, Sample(0.1, TEMPLATE))
    samples.add(Arm.OTHER_SALT, Sample(0.1, TEMPLATE + beyond))
    assert samples.suspicious is hit


@pytest.mark.parametrize(("own", "passes"), [(8, False), (16, False), (44, False), (45, True)])
def test_the_audits_control_must_still_reach_a_quarter_into_the_prompt(own, passes):
    assert audit(own, cross=0).isolated is passes
