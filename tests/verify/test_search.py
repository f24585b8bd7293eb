import os
import subprocess
import sys
from dataclasses import replace

import pytest
from z3 import Not

from kvfence.protocol import Commit, DecodeNode, Free, PageLedger, PrefillRank, Restart
from kvfence.protocol.designs import FAULTY, SOUND
from kvfence.verify import search as search_module
from kvfence.verify.conformance import Conformance
from kvfence.verify.model import ACTIONS
from kvfence.verify.scenarios import EXPOSED_IN, OVER_PREFILL, RequestSpec, Scenario
from kvfence.verify.search import search
from kvfence.verify.world import System
from tests.verify.mutants import AsksOnce, stricter, without_effect

ONE = Scenario("one", (RequestSpec("a"),), retries=1)
CACHE = Scenario(
    "cache",
    (RequestSpec("a", calm=True),) * 2,
    pages=2,
    calm_arrive_first=True,
    shares=True,
    offloads=1,
)
GROWS = Scenario("grows", (RequestSpec("a", calm=True),), pages=2, grows=True)


def conform(design, scenario, actions=ACTIONS):
    system = System(design, scenario)
    return search(system, Conformance(system, actions)).broken


def test_the_sound_design_passes_and_takes_every_action_of_the_model():
    exercised = set()
    for scenario in (ONE, CACHE, GROWS, OVER_PREFILL):
        system = System(SOUND, scenario)
        conformance = Conformance(system)
        assert search(system, conformance).broken == ""
        exercised |= conformance.exercised
    assert exercised == set(ACTIONS)


@pytest.mark.parametrize("design", FAULTY, ids=lambda design: design.name)
def test_each_faulty_design_is_refuted(design):
    found = search(System(design, EXPOSED_IN[design.name]))
    if design.name == "cancel-one-half":
        assert found.broken == "recovery"
        assert "never comes back" in found.trace[-1].text
    else:
        assert found.broken == "safety"
        assert found.trace[-1].text.startswith("Decode reads page")


def test_a_trace_does_not_depend_on_the_hash_seed():
    script = """
from kvfence.protocol.designs import DESIGNS
from kvfence.verify.scenarios import EXPOSED_IN
from kvfence.verify.search import System, search
for name in ("cancel-one-half", "counting-tokens", "unscoped-prefix", "release-on-timeout"):
    print(search(System(DESIGNS[name], EXPOSED_IN[name])))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    )
    assert "Decode reads page" in first
    assert first == second


@pytest.mark.parametrize(
    "actions",
    [
        pytest.param(stricter("release", lambda m, t: Not(m.held(t))), id="release guard"),
        pytest.param(stricter("drain", lambda m, t, r: m.waiting(t)), id="drain guard"),
        pytest.param(without_effect("commit", "waiting"), id="commit effect"),
        pytest.param(without_effect("land", "holds"), id="land effect"),
        pytest.param(without_effect("fence", "fenced"), id="fence effect"),
    ],
)
def test_a_change_to_the_model_alone_fails(actions):
    assert conform(SOUND, ONE, actions) == "conformance"


@pytest.mark.parametrize(
    "design",
    [design for design in FAULTY if design.router is SOUND.router],  # a router moves no page
    ids=lambda design: design.name,
)
def test_a_faulty_design_fails_conformance_with_the_safety_check_off(design, monkeypatch):
    monkeypatch.setattr(search_module, "foreign_read", lambda *_: None)
    assert conform(design, EXPOSED_IN[design.name]) == "conformance"


class ForgetsSpareCopy(PrefillRank):
    """Drains while a spare copy is still out, which one request cannot feel."""

    def _credit(self, job, write):
        super()._credit(job, write)
        job.writes.clear()


def swallowing(kind):
    class Node(DecodeNode):
        def _settle(self, transfer, effects):
            return [e for e in super()._settle(transfer, effects) if not isinstance(e, kind)]

    return replace(SOUND, decode=Node)


@pytest.mark.parametrize(
    "design",
    [
        pytest.param(replace(SOUND, rank=ForgetsSpareCopy), id="forgets a spare copy"),
        pytest.param(swallowing(Commit), id="never says Commit"),
    ],
)
def test_a_change_to_the_classes_alone_fails_even_where_it_does_no_harm(design):
    assert search(System(design, ONE)).broken == ""
    assert conform(design, ONE) == "conformance"


class CommitsEarly(DecodeNode):
    """Its books are right, but the engine is told to read."""

    def reserve(self, ticket, *arguments):
        return [*super().reserve(ticket, *arguments), Commit(ticket)]


def test_safety_follows_what_the_engine_is_told():
    assert search(System(replace(SOUND, decode=CommitsEarly), ONE)).broken == "safety"


class KeepsSources(PrefillRank):
    def _unpin(self, job):
        return []


class KeepsOwners(PageLedger):
    def release(self, ticket):
        freed = super().release(ticket)
        self.owners.update(dict.fromkeys(freed, ticket))
        return freed


@pytest.mark.parametrize(
    "design",
    [
        pytest.param(replace(SOUND, decode=AsksOnce), id="never asks again after a lost Abort"),
        pytest.param(replace(SOUND, rank=KeepsSources), id="never unpins"),
        pytest.param(replace(SOUND, ledger=KeepsOwners), id="frees only in the allocator"),
        pytest.param(swallowing(Free), id="frees only in the ledger"),
        pytest.param(swallowing(Restart), id="never says Restart"),
    ],
)
def test_a_design_that_loses_a_page_fails_recovery(design):
    assert search(System(design, ONE)).broken == "recovery"
