"""Has z3 discharge the induction, and find a run in which a request completes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import z3

from kvfence.findings import Verdict
from kvfence.verify.invariant import initial, invariant, theorem
from kvfence.verify.logic import Formula, State, Transition, after, declare, fresh, letters_of
from kvfence.verify.model import ACTIONS, FIXED, VARIABLE

Actions = Mapping[str, Callable[..., Transition]]

# One request's way from reservation to release, with the variables that each action takes.
COMPLETION = (
    "take tp, enlist tr, reserve t, compute trs, post trps, land trps, settle trps, claim trp, "
    "drain tr, unpin trs, commit t, release t"
)


@dataclass(frozen=True)
class Obligation:
    claim: str
    verdict: Verdict
    detail: str = ""


def any_state() -> State:
    return State(**{name: declare(name, row) for name, row in {**FIXED, **VARIABLE}.items()})


def prove(seconds: float, actions: Actions = ACTIONS) -> Iterator[Obligation]:
    """The base case, one step of each action, and that the invariant implies the theorem."""
    state = any_state()
    assumed = list(invariant(state).values())
    yield _entails("the invariant holds at the start", [], invariant(initial(state)), seconds)
    for name, action in actions.items():
        taken = action(state, *fresh(letters_of(action)[1:]))
        goals = invariant(after(state, taken))
        yield _entails(f"{name} keeps the invariant", assumed + taken.requires, goals, seconds)
    goals = {"the theorem": theorem(state)}
    yield _entails("the invariant implies the theorem", assumed, goals, seconds)


def completes(seconds: float, actions: Actions = ACTIONS) -> Obligation:
    """A theorem about reads would be empty if no request could ever read."""
    state, terms = initial(any_state()), dict(zip("trps", fresh("trps"), strict=True))
    solver = _solver(seconds)
    for name, letters in map(str.split, COMPLETION.split(",")):
        if name == "release":
            solver.add(state.reading(terms["t"]), state.owns(terms["t"], terms["p"]))
        taken = actions[name](state, *(terms[letter] for letter in letters))
        solver.add(taken.requires)
        state = after(state, taken)
    solver.add(z3.Not(state.owns(terms["t"], terms["p"])))
    claim, answer = "a request can complete", solver.check()
    if answer == z3.unknown:
        return Obligation(claim, Verdict.INCONCLUSIVE, solver.reason_unknown())
    return Obligation(claim, Verdict.PASS if answer == z3.sat else Verdict.FAIL)


def _entails(
    claim: str, assumed: list[Formula], goals: dict[str, Formula], seconds: float
) -> Obligation:
    solver = _solver(seconds)
    solver.add(assumed)
    for name, goal in goals.items():
        solver.push()
        solver.add(z3.Not(goal))
        answer = solver.check()
        if answer == z3.sat:
            return Obligation(claim, Verdict.FAIL, f"it can break this: {name}")
        if answer != z3.unsat:
            return Obligation(claim, Verdict.INCONCLUSIVE, f"{name}: {solver.reason_unknown()}")
        solver.pop()
    return Obligation(claim, Verdict.PASS)


def _solver(seconds: float) -> z3.Solver:
    solver = z3.Solver()
    solver.set(timeout=max(1, round(seconds * 1000)))
    return solver
