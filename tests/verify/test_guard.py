"""The guard's hand-over under `verify`: it passes, and each mutant of it is caught."""

from dataclasses import replace

import pytest

from kvfence.findings import Verdict
from kvfence.guard.handover import DecodeSide, PrefillSide
from kvfence.protocol import Abort, DecodeNode, Drained
from kvfence.verify import claims
from kvfence.verify.claims import Claim
from kvfence.verify.guard.scenarios import SCENARIOS
from kvfence.verify.guard.world import Sides

SCENARIO = {scenario.name: scenario for scenario in SCENARIOS}


class AcknowledgesUnderWay(PrefillSide):
    write_failed = False

    def fail_chunk(self, room):
        self.write_failed = True
        return super().fail_chunk(room)

    def receive(self, envelope):
        actions = super().receive(envelope)
        if isinstance(envelope.message, Abort) and not self.write_failed:
            actions.append(envelope.answer(Drained(envelope.message.ticket, self.name), None))
        return actions


class AcknowledgesFailedWrite(PrefillSide):
    def fail_chunk(self, room):
        return [*self.fail(room, None), *self.end_chunk(room)]


class ForgetsClosedRoom(PrefillSide):
    def _close(self, room, reason):
        return []


class AnswersOnlyOnce(PrefillSide):
    def receive(self, envelope):
        return [] if envelope.room in self.closed else super().receive(envelope)


class IgnoresAttempt(DecodeSide):
    def receive(self, envelope):
        use = self.uses.get(envelope.room)
        return super().receive(replace(envelope, attempt=use.attempt) if use else envelope)


class ReleasesOnTimeOut(DecodeSide):
    def time_out(self, room):
        return self.abandon(room)


class Uncovered(DecodeNode):
    def _covers(self, transfer, written):
        return True


class CommitsWithoutCover(DecodeSide):
    def __init__(self, name, limit, budget):
        super().__init__(name, limit, budget)
        self.node = Uncovered(limit, budget)


class HearsOneRank(DecodeSide):
    def reserve(self, room, pages, writers, group=(), layout=""):
        return super().reserve(room, pages, writers[:1], group, layout)


class NeverQuiet(DecodeSide):
    def _advance(self, room, effects):
        self.uses[room].quiet = True
        return super()._advance(room, effects)


class NeverRestarts(DecodeSide):
    def __init__(self, name, limit, budget):
        super().__init__(name, limit, 1 << 30)


class ServesNobody(PrefillSide):
    def begin_chunk(self, room):
        return False


FREED, UNWRITTEN, LOST = "which had been freed", "did not write it", "never comes back"
# Each with a scenario that exposes it, a step of its trace, and how the trace ends.
MUTANTS = [
    (AcknowledgesUnderWay, "chunks", "Rank 0 sends A's Drained", FREED),
    (AcknowledgesFailedWrite, "chunks", "fails, and may still land", "says it has drained"),
    (ForgetsClosedRoom, "chunks", "asks to write chunk 0", FREED),
    (AnswersOnlyOnce, "chunks", "Every message", LOST),
    (IgnoresAttempt, "reused-room", "Decode restarts", FREED),
    (ReleasesOnTimeOut, "chunks", "times out. Decode frees page 0", FREED),
    (CommitsWithoutCover, "chunks", "Decode starts to read", UNWRITTEN),
    (HearsOneRank, "two-prefill-ranks", "Decode starts to read", UNWRITTEN),
    (NeverQuiet, "over-prefill-limit", "Decode gives up", LOST),
    (NeverRestarts, "over-prefill-limit", "times out", LOST),
]
each_mutant = pytest.mark.parametrize(
    ("mutant", "scenario", "step", "ending"), MUTANTS, ids=[row[0].__name__ for row in MUTANTS]
)


def sides(mutant):
    return Sides(decode=mutant) if issubclass(mutant, DecodeSide) else Sides(prefill=mutant)


def searched(sides, scenario):
    return claims.guard_search(Claim(claims.GUARD_SEARCH, scenario), sides, SCENARIO[scenario])


def stressed(sides, requests, seed=0):
    return claims.guard_stress(Claim(claims.GUARD_STRESS, "hand-over"), sides, requests, seed)


def test_the_default_sides_are_the_guards_own():
    assert Sides() == (DecodeSide, PrefillSide)


@pytest.mark.parametrize("scenario", ["chunks", "reused-room"])
def test_the_sound_sides_pass_a_search(scenario):
    finding = searched(Sides(), scenario)
    assert finding.verdict is Verdict.PASS
    assert finding.evidence["states"] > 1000
    assert "prefill_ranks 1" in finding.untested[0]


@each_mutant
def test_the_search_catches_a_mutant(mutant, scenario, step, ending):
    finding = searched(sides(mutant), scenario)
    assert finding.verdict is Verdict.FAIL
    texts = [line["text"] for line in finding.evidence["trace"]]
    assert any(step in text for text in texts), texts
    assert ending in texts[-1]
    assert ending in finding.summary
    assert finding.evidence["diagram"].startswith("sequenceDiagram")


# The attempt matters only to an old answer that outlives a restart, which a random run seldom has.
@pytest.mark.parametrize("mutant", [row[0] for row in MUTANTS if row[0] is not IgnoresAttempt])
def test_the_stress_run_catches_a_mutant(mutant):
    finding = stressed(sides(mutant), 30_000)
    assert finding.verdict is Verdict.FAIL
    assert finding.evidence["trace"][-1]["text"] in finding.summary
    assert finding == stressed(sides(mutant), 30_000)


def test_the_sound_sides_pass_a_stress_run_that_meets_every_fault():
    finding = stressed(Sides(), 3000)
    assert finding.verdict is Verdict.PASS
    faults = {"lose", "repeat", "abort", "fail", "fail_chunk", "time_out", "crash", "restart"}
    assert finding.evidence["counts"].keys() >= faults


def test_sides_that_serve_nobody_do_not_pass():
    assert searched(sides(ServesNobody), "chunks").verdict is Verdict.INCONCLUSIVE
    assert stressed(sides(ServesNobody), 1).verdict is Verdict.INCONCLUSIVE
