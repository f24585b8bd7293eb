"""The few words that the model is written in, over z3.

A variable's sort comes from its first letter: t, u, v tickets; p, q pages; r ranks; s sources.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import z3

Term: TypeAlias = Any
Formula: TypeAlias = Any
Relation: TypeAlias = Callable[..., Formula]
State: TypeAlias = SimpleNamespace  # a Relation under each name

_SORTS = {
    letter: z3.DeclareSort(name)
    for name, letters in {"Ticket": "tuv", "Page": "pq", "Rank": "r", "Source": "s"}.items()
    for letter in letters
}


@dataclass(frozen=True)
class Transition:
    """What must hold for an action to be taken, and the relations that it redefines."""

    requires: list[Formula]
    changes: dict[str, Relation]


def step(*requires: Formula, **changes: Relation) -> Transition:
    return Transition(list(requires), changes)


def after(state: State, taken: Transition) -> State:
    return State(**{**vars(state), **taken.changes})


def declare(name: str, letters: str) -> Relation:
    relation: Relation = z3.Function(name, *(_SORTS[each] for each in letters), z3.BoolSort())
    return relation


def fresh(letters: str) -> list[Term]:
    return [z3.FreshConst(_SORTS[letter], letter) for letter in letters]


def letters_of(function: Callable[..., Any]) -> str:
    return "".join(name[0] for name in inspect.signature(function).parameters)


def every(body: Relation) -> Formula:
    variables = fresh(letters_of(body))
    return z3.ForAll(variables, body(*variables))


def some(body: Relation) -> Formula:
    variables = fresh(letters_of(body))
    return z3.Exists(variables, body(*variables))


def no(body: Relation) -> Formula:
    return z3.Not(some(body))


def never(*_: Term) -> Formula:
    return z3.BoolVal(False)


def plus(relation: Relation, *row: Term) -> Relation:
    return lambda *terms: z3.Or(relation(*terms), _begins(terms, row))


def minus(relation: Relation, *row: Term) -> Relation:
    """Without the rows that begin with `row`."""
    return lambda *terms: z3.And(relation(*terms), z3.Not(_begins(terms, row)))


def _begins(terms: tuple[Term, ...], row: tuple[Term, ...]) -> Formula:
    return z3.And([term == value for term, value in zip(terms, row, strict=False)])
