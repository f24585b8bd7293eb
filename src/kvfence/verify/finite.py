"""Runs the proved model's own formulas on a small, concrete state."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any, TypeAlias

import z3

from kvfence.verify.logic import Formula, Term, fresh, letters_of
from kvfence.verify.model import ACTIONS, VARIABLE
from kvfence.verify.proof import Actions, any_state

Fact: TypeAlias = tuple[Any, ...]  # a relation's name, then one of its rows
Facts: TypeAlias = frozenset[Fact]
_Binding: TypeAlias = dict[str, Hashable]
_Test: TypeAlias = Callable[[Facts, _Binding], Any]

_CONNECTIVES: dict[int, Callable[..., Any]] = {
    z3.Z3_OP_TRUE: lambda: True,
    z3.Z3_OP_FALSE: lambda: False,
    z3.Z3_OP_AND: lambda *parts: all(parts),
    z3.Z3_OP_OR: lambda *parts: any(parts),
    z3.Z3_OP_NOT: lambda part: not part,
    z3.Z3_OP_IMPLIES: lambda premise, conclusion: not premise or conclusion,
    z3.Z3_OP_ITE: lambda test, then, otherwise: then if test else otherwise,
    z3.Z3_OP_EQ: lambda left, right: left == right,
}


class FiniteModel:
    """The model's actions over finite `domains`: the members of each sort, by its name."""

    def __init__(
        self, domains: Mapping[str, Sequence[Hashable]], actions: Actions = ACTIONS
    ) -> None:
        self._domains = domains
        self._actions: dict[str, tuple[list[_Binding], _Test, dict[str, Any]]] = {}
        state = any_state()
        for name, action in actions.items():
            terms = fresh(letters_of(action)[1:])
            taken = action(state, *terms)
            changes = {}
            for relation, definition in taken.changes.items():
                row = fresh(VARIABLE[relation])
                changes[relation] = self._bindings(row), self._compile(definition(*row))
            guard = self._compile(z3.And(taken.requires))
            self._actions[name] = self._bindings(terms), guard, changes
        self.successors = cache(self._successors_of)
        self.explain = cache(self._explain)

    def _explain(self, before: Facts, after: Facts) -> tuple[str, ...] | None:
        """Actions that lead from one state to the other, each changing only what differs."""
        difference = before ^ after
        if not difference:
            return ()
        relations = {fact[0] for fact in difference}
        for name, (_, _, changes) in self._actions.items():
            if relations.isdisjoint(changes):
                continue
            for changed in self.successors(before, name):
                if changed <= difference:
                    rest = self.explain(before ^ changed, after)
                    if rest is not None:
                        return (name, *rest)
        return None

    def _successors_of(self, facts: Facts, name: str) -> list[Facts]:
        """For each way to take the action, the facts that it flips."""
        bindings, guard, changes = self._actions[name]
        flips = [
            frozenset(
                fact
                for relation, (rows, test) in changes.items()
                for row in rows
                if test(facts, binding | row) != ((fact := (relation, *row.values())) in facts)
            )
            for binding in bindings
            if guard(facts, binding)
        ]
        return [changed for changed in flips if changed]

    def _bindings(self, terms: Sequence[Term]) -> list[_Binding]:
        names = [term.decl().name() for term in terms]
        values = product(*(self._domains[term.sort().name()] for term in terms))
        return [dict(zip(names, row, strict=True)) for row in values]

    def _compile(self, formula: Formula) -> _Test:
        if z3.is_quantifier(formula):
            terms = [z3.FreshConst(formula.var_sort(i)) for i in range(formula.num_vars())]
            body = self._compile(z3.substitute_vars(formula.body(), *reversed(terms)))
            join, rows = all if formula.is_forall() else any, self._bindings(terms)
            return lambda facts, binding: join(body(facts, binding | row) for row in rows)
        name, kind = formula.decl().name(), formula.decl().kind()
        if kind != z3.Z3_OP_UNINTERPRETED:
            connective, parts = _CONNECTIVES[kind], list(map(self._compile, formula.children()))
            return lambda facts, binding: connective(*[part(facts, binding) for part in parts])
        if not formula.children():
            return lambda _, binding: binding[name]
        columns = [child.decl().name() for child in formula.children()]
        return lambda facts, binding: (name, *[binding[column] for column in columns]) in facts
