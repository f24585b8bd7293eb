"""The proved model or the real classes, with one step changed."""

from functools import wraps

from kvfence.protocol import DecodeNode
from kvfence.verify.logic import Transition
from kvfence.verify.model import ACTIONS


class AsksOnce(DecodeNode):
    def _overdue(self, transfer):
        super()._overdue(transfer)
        return []


def changed(name, change):
    """`change` takes the action's Transition and then its arguments, and returns another."""

    @wraps(ACTIONS[name])
    def action(*arguments):
        return change(ACTIONS[name](*arguments), *arguments)

    return {**ACTIONS, name: action}


def stricter(name, guard):
    return changed(
        name, lambda step, *terms: Transition([*step.requires, guard(*terms)], step.changes)
    )


def without_effect(name, relation):
    def drop(step, *_):
        return Transition(step.requires, {k: v for k, v in step.changes.items() if k != relation})

    return changed(name, drop)
