import pytest
import z3

from kvfence.findings import Verdict
from kvfence.verify import proof
from kvfence.verify.invariant import invariant
from kvfence.verify.logic import Transition, after, fresh, letters_of, never
from kvfence.verify.model import ACTIONS, VARIABLE
from kvfence.verify.proof import any_state, completes, prove
from tests.verify.mutants import changed, stricter, without_effect

SECONDS = 60


def any_step(name):
    return ACTIONS[name](any_state(), *fresh(letters_of(ACTIONS[name])[1:]))


def failures(actions):
    return [each.claim for each in prove(SECONDS, actions) if each.verdict is Verdict.FAIL]


def test_the_design_is_proved_and_a_request_can_complete():
    obligations = [*prove(SECONDS), completes(SECONDS)]
    assert [each.verdict for each in obligations] == [Verdict.PASS] * (len(ACTIONS) + 3)


@pytest.mark.parametrize("name", ACTIONS)
def test_no_step_of_the_induction_is_vacuous(name):
    state, step = any_state(), any_step(name)
    assert set(step.changes) <= set(VARIABLE)
    rows = {relation: fresh(VARIABLE[relation]) for relation in step.changes}
    later = after(state, step)
    differs = [getattr(state, key)(*row) != getattr(later, key)(*row) for key, row in rows.items()]
    solver = z3.Solver()
    solver.add(*invariant(state).values(), *step.requires, z3.Or(differs))
    assert solver.check() == z3.sat


@pytest.mark.parametrize(
    ("name", "index"), [(name, i) for name in ACTIONS for i in range(len(any_step(name).requires))]
)
def test_every_guard_is_needed(name, index):
    def drop(step, *_):
        return Transition(step.requires[:index] + step.requires[index + 1 :], step.changes)

    assert failures({name: changed(name, drop)[name]}) == [f"{name} keeps the invariant"]


def test_an_invariant_too_weak_for_the_theorem_fails(monkeypatch):
    monkeypatch.setattr(proof, "invariant", lambda _: {"nothing": z3.BoolVal(True)})
    assert failures(ACTIONS) == ["the invariant implies the theorem"]


def test_an_invariant_that_nothing_satisfies_fails(monkeypatch):
    monkeypatch.setattr(proof, "invariant", lambda _: {"false": never()})
    assert failures(ACTIONS) == ["the invariant holds at the start"]


def test_a_solver_that_runs_out_is_inconclusive(monkeypatch):
    def starved(_):
        solver = z3.Solver()
        solver.set(rlimit=1)  # unlike a timeout, this runs out at the same point on any machine
        return solver

    monkeypatch.setattr(proof, "_solver", starved)
    base_case, *others = [*prove(SECONDS), completes(SECONDS)]
    assert base_case.verdict is not Verdict.FAIL  # z3 settles it with no search
    assert {each.verdict for each in others} == {Verdict.INCONCLUSIVE}
    assert all(each.detail for each in others)


def test_an_answer_of_unknown_is_never_a_proof(monkeypatch):
    monkeypatch.setattr(z3.Solver, "check", lambda _: z3.unknown)
    obligations = [*prove(SECONDS), completes(SECONDS)]
    assert {each.verdict for each in obligations} == {Verdict.INCONCLUSIVE}


@pytest.mark.parametrize(
    "actions",
    [
        pytest.param(stricter("commit", never), id="commit never happens"),
        pytest.param(without_effect("commit", "reading"), id="commit reads nothing"),
        pytest.param(without_effect("release", "owns"), id="release frees nothing"),
    ],
)
def test_a_model_in_which_no_request_completes_fails(actions):
    assert completes(SECONDS, actions).verdict is Verdict.FAIL
