import random
from itertools import product

import pytest
import z3

from kvfence.verify.finite import FiniteModel
from kvfence.verify.logic import State, fresh, letters_of
from kvfence.verify.model import ACTIONS, FIXED, VARIABLE

MEMBERS = (0, 1)
MODEL = FiniteModel(dict.fromkeys(("Ticket", "Page", "Rank", "Source"), MEMBERS))
COLUMNS = {**FIXED, **VARIABLE}
TERMS = {}
for letters in ("tuv", "pq", "r", "s"):
    TERMS |= dict.fromkeys(letters, fresh(letters[0] * len(MEMBERS)))


def rows(letters):
    return product(MEMBERS, repeat=len(letters))


def terms(letters, row):
    return [TERMS[letter][member] for letter, member in zip(letters, row, strict=True)]


def sample(rng):
    """Each relation is sparse or dense, so that a guard over all its rows can go either way."""
    density = {name: rng.choice([0.05, 0.5, 0.95]) for name in COLUMNS}
    every_fact = ((name, *row) for name, letters in COLUMNS.items() for row in rows(letters))
    return frozenset(fact for fact in every_fact if rng.random() < density[fact[0]])


def successors_by_z3(facts, name):
    solver = z3.Solver()
    for letter in "tprs":
        (any_term,), (first, second) = fresh(letter), TERMS[letter]
        solver.add(
            first != second, z3.ForAll(any_term, z3.Or(any_term == first, any_term == second))
        )

    def relation(name):
        true = [terms(COLUMNS[name], fact[1:]) for fact in facts if fact[0] == name]
        return lambda *given: z3.Or(
            [z3.And([a == b for a, b in zip(given, row, strict=True)]) for row in true]
        )

    def holds(formula):
        answer = solver.check(formula)
        assert answer != z3.unknown
        return answer == z3.sat

    state, letters = State(**{key: relation(key) for key in COLUMNS}), letters_of(ACTIONS[name])[1:]
    for arguments in rows(letters):
        step = ACTIONS[name](state, *terms(letters, arguments))
        if holds(z3.And(step.requires)):
            yield frozenset(
                (key, *row)
                for key, definition in step.changes.items()
                for row in rows(COLUMNS[key])
                if holds(definition(*terms(COLUMNS[key], row))) != ((key, *row) in facts)
            )


@pytest.mark.parametrize("name", ACTIONS)
def test_the_interpreter_agrees_with_z3(name):
    rng, taken = random.Random(name), 0
    for count in range(1, 60):
        facts = sample(rng)
        expected = [flips for flips in successors_by_z3(facts, name) if flips]
        assert MODEL.successors(facts, name) == expected
        taken += bool(expected)
        if taken >= 2 and count >= 4:
            break
    assert taken >= 2


def test_a_change_is_explained_only_by_actions_that_may_happen():
    reserved = frozenset(
        {("owns", 0, 0), ("mine", 0, 0), ("party", 0, 0), ("opened", 0), ("waiting", 0)}
    )
    freed = reserved - {("owns", 0, 0), ("waiting", 0)}
    assert MODEL.explain(frozenset(), reserved) == ("take", "enlist", "reserve")
    assert MODEL.explain(reserved, freed) is None
    assert MODEL.explain(reserved, freed | {("drained", 0, 0)}) == ("drain", "release")
