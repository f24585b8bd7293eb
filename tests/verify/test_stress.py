import os
import subprocess
import sys

import pytest

from kvfence.errors import InputError
from kvfence.protocol import PUBLIC, PrefillRank, Reply, Router
from kvfence.protocol.designs import DESIGNS, FAULTY, SOUND, Design
from kvfence.verify.stress import stress
from kvfence.verify.stress.loop import FAULTS, Violation
from kvfence.verify.stress.pool import FakePool
from tests.verify.mutants import AsksOnce

REQUESTS, SEED = 10_000, 0
RECOVERIES = (
    "served",
    "refused",
    "aborted",
    "pages read",
    "pages generated",
    "messages reordered",
    "writes retried",
    "writes fenced",
    "writes landing after a crash",
    "source pages reused",
    "deadlines passed",
    "hold timeouts",
    "quarantines past the budget",
    "decode restarts",
    "pages back by a restart",
    *(f"prefix pages {v}" for v in ("published", "borrowed", "evicted", "offloaded", "restored")),
)


def test_the_sound_design_survives_every_fault():
    outcome = stress(SOUND, REQUESTS, SEED)
    assert outcome.violation is None
    assert [name for name in (*FAULTS, *RECOVERIES) if not outcome.counts.get(name)] == []
    replies = sum(outcome.counts[name] for name in ("served", "refused", "aborted"))
    assert replies == outcome.requests == REQUESTS


@pytest.mark.parametrize("design", FAULTY, ids=lambda design: design.name)
def test_the_same_run_catches_each_faulty_design(design):
    leaks = design.name in ("cancel-one-half", "forgotten-abort")
    assert ("left running" if leaks else "read page") in stress(design, REQUESTS, SEED).violation


class KeepsSources(PrefillRank):
    def _unpin(self, job):
        return [] if job.ticket == 7 else super()._unpin(job)


class RepliesTwice(Router):
    def _end(self, ticket, event):
        effects = super()._end(ticket, event)
        return effects + [effect for effect in effects if isinstance(effect, Reply)]


class NeverReplies(Router):
    def _end(self, ticket, event):
        return [effect for effect in super()._end(ticket, event) if not isinstance(effect, Reply)]


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"decode": AsksOnce}, "no crashed rank pins it"),
        ({"rank": KeepsSources}, "never came back"),
        ({"router": RepliesTwice}, "second reply"),
        ({"router": NeverReplies}, "never had a reply"),
    ],
)
def test_recovery_hides_no_leak(part, words):
    assert words in stress(Design("leaky", "", **part), 600, SEED).violation


def test_a_seed_replays_a_failure_under_any_hash_seed():
    here = stress(DESIGNS["release-on-timeout"], REQUESTS, 5)
    assert here.violation
    assert here != stress(DESIGNS["release-on-timeout"], REQUESTS, 6)
    code = (
        "from kvfence.protocol.designs import DESIGNS; from kvfence.verify.stress import stress;"
        f"print(stress(DESIGNS['release-on-timeout'], {REQUESTS}, 5))"
    )
    for hash_seed in "12":
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        there = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
        assert there.strip() == repr(here)


def test_a_violation_names_the_public_scope_in_words():
    pool, stamp = FakePool("decode", 1, shards=1), (0, 0, "tenant a")
    pool.shards[0][0] = stamp
    with pytest.raises(Violation, match="Request 1 of the public scope read"):
        pool.read(1, PUBLIC, (0,), [stamp])


def test_an_empty_run_is_no_pass():
    with pytest.raises(InputError, match="at least one request"):
        stress(SOUND, 0, SEED)
