"""The protocol as a transition system over any number of tickets, pages and ranks.

There is no network here. `mine`, `party`, `drained` and `claims` say that a message was once sent,
and stay true, so anyone may act on one late, twice or never: that is every loss, repetition and
reordering. Nothing forces a step, so a crashed or stalled rank is one that takes no more.
"""

from collections.abc import Callable

from z3 import And, If, Implies, Not, Or

from kvfence.verify.logic import (
    Formula,
    State,
    Term,
    Transition,
    every,
    minus,
    never,
    no,
    plus,
    some,
    step,
)

# Each relation's columns, by the first letters of logic.py.
FIXED = {"same_scope": "tu", "public": "t"}
VARIABLE = {
    # Decode's books.
    "opened": "t",  # reserved or turned away, once and for all
    "waiting": "t",
    "reading": "t",
    "held": "t",  # in quarantine or not
    "owns": "tp",
    "cached": "pu",  # as part of u's prompt
    "borrows": "tpu",
    "copying": "pu",
    "saved": "pu",
    # Messages that were sent.
    "mine": "tp",  # Reserve names the page
    "party": "tr",  # Reserve went to the rank
    "drained": "tr",
    "claims": "trp",  # Drained lists the page
    # A rank's books.
    "pinned": "trs",
    "in_flight": "trps",
    # What is really so, which no party can see.
    "landed": "trp",
    "fenced": "t",
    "holds": "pru",  # rank r's share of the page is u's data
    "source_holds": "rsu",
    "saved_whole": "pu",
}

ACTIONS: dict[str, Callable[..., Transition]] = {}


def action(function: Callable[..., Transition]) -> Callable[..., Transition]:
    ACTIONS[function.__name__] = function
    return function


def allowed(m: State, t: Term, u: Term) -> Formula:
    return Or(t == u, m.same_scope(t, u), m.public(u))


def whole(m: State, p: Term, u: Term) -> Formula:
    """Every share of the page is u's data."""
    return every(lambda r: Implies(m.party(u, r), m.holds(p, r, u)))


def _free(m: State, p: Term) -> Formula:
    return no(lambda u: Or(m.owns(u, p), m.cached(p, u)))


def _all_drained(m: State, t: Term) -> Formula:
    return every(lambda r: Implies(m.party(t, r), m.drained(t, r)))


@action
def take(m: State, t: Term, p: Term) -> Transition:
    return step(Not(m.opened(t)), _free(m, p), owns=plus(m.owns, t, p), mine=plus(m.mine, t, p))


@action
def borrow(m: State, t: Term, p: Term, u: Term) -> Transition:
    return step(m.cached(p, u), allowed(m, t, u), borrows=plus(m.borrows, t, p, u))


@action
def enlist(m: State, t: Term, r: Term) -> Transition:
    return step(Not(m.opened(t)), party=plus(m.party, t, r))


@action
def reserve(m: State, t: Term) -> Transition:
    return step(
        Not(m.opened(t)),
        some(lambda r: m.party(t, r)),
        opened=plus(m.opened, t),
        waiting=plus(m.waiting, t),
    )


@action
def turn_away(m: State, t: Term) -> Transition:
    return step(no(lambda p: m.mine(t, p)), opened=plus(m.opened, t))


@action
def compute(m: State, t: Term, r: Term, s: Term) -> Transition:
    return step(
        no(lambda u: m.pinned(u, r, s)),
        pinned=plus(m.pinned, t, r, s),
        source_holds=plus(minus(m.source_holds, r, s), r, s, t),
    )


@action
def post(m: State, t: Term, r: Term, p: Term, s: Term) -> Transition:
    return step(
        m.opened(t),
        m.mine(t, p),
        m.party(t, r),
        m.pinned(t, r, s),
        Not(m.drained(t, r)),
        in_flight=plus(m.in_flight, t, r, p, s),
    )


@action
def land(m: State, t: Term, r: Term, p: Term, s: Term) -> Transition:
    """It asks nobody, carries what the source holds now, and can happen again: a retry."""

    def holds(q: Term, r2: Term, u: Term) -> Formula:
        written = And(m.source_holds(r, s, u), Or(r2 == r, m.holds(q, r2, u)))
        return If(q == p, written, m.holds(q, r2, u))

    return step(
        m.in_flight(t, r, p, s), Not(m.fenced(t)), holds=holds, landed=plus(m.landed, t, r, p)
    )


@action
def settle(m: State, t: Term, r: Term, p: Term, s: Term) -> Transition:
    return step(in_flight=minus(m.in_flight, t, r, p, s))


@action
def claim(m: State, t: Term, r: Term, p: Term) -> Transition:
    return step(m.landed(t, r, p), claims=plus(m.claims, t, r, p))


@action
def drain(m: State, t: Term, r: Term) -> Transition:
    return step(no(lambda p, s: m.in_flight(t, r, p, s)), drained=plus(m.drained, t, r))


@action
def unpin(m: State, t: Term, r: Term, s: Term) -> Transition:
    return step(no(lambda p: m.in_flight(t, r, p, s)), pinned=minus(m.pinned, t, r, s))


@action
def commit(m: State, t: Term) -> Transition:
    return step(
        m.waiting(t),
        _all_drained(m, t),
        every(lambda r, p: Implies(And(m.party(t, r), m.mine(t, p)), m.claims(t, r, p))),
        waiting=minus(m.waiting, t),
        reading=plus(m.reading, t),
    )


@action
def hold(m: State, t: Term) -> Transition:
    return step(m.waiting(t), waiting=minus(m.waiting, t), held=plus(m.held, t))


@action
def release(m: State, t: Term) -> Transition:
    return step(
        m.opened(t),
        _all_drained(m, t),
        **{
            name: minus(getattr(m, name), t)
            for name in ("waiting", "held", "reading", "owns", "borrows")
        },
    )


@action
def grow(m: State, t: Term, p: Term) -> Transition:
    return step(
        m.reading(t),
        _free(m, p),
        owns=plus(m.owns, t, p),
        holds=lambda q, r, u: If(q == p, And(u == t, m.party(t, r)), m.holds(q, r, u)),
    )


@action
def publish(m: State, t: Term, p: Term) -> Transition:
    return step(
        m.reading(t),
        m.owns(t, p),
        owns=minus(m.owns, t, p),
        cached=plus(m.cached, p, t),
        borrows=plus(m.borrows, t, p, t),
    )


@action
def evict(m: State, p: Term) -> Transition:
    return step(
        no(lambda t, u: m.borrows(t, p, u)),
        no(lambda u: m.copying(p, u)),
        cached=minus(m.cached, p),
    )


@action
def begin_offload(m: State, p: Term, u: Term) -> Transition:
    return step(m.cached(p, u), copying=plus(m.copying, p, u))


@action
def end_offload(m: State, p: Term, u: Term) -> Transition:
    return step(
        m.copying(p, u),
        copying=minus(m.copying, p, u),
        saved=plus(m.saved, p, u),
        saved_whole=lambda q, v: If(And(q == p, v == u), whole(m, p, u), m.saved_whole(q, v)),
    )


@action
def restore(m: State, p: Term, u: Term, q: Term) -> Transition:
    def holds(p2: Term, r: Term, v: Term) -> Formula:
        return If(p2 == q, And(m.saved_whole(p, u), v == u, m.party(u, r)), m.holds(p2, r, v))

    return step(m.saved(p, u), _free(m, q), cached=plus(m.cached, q, u), holds=holds)


@action
def discard(m: State, p: Term, u: Term) -> Transition:
    return step(saved=minus(m.saved, p, u), saved_whole=minus(m.saved_whole, p, u))


@action
def fence(m: State) -> Transition:
    """The decode process ends, at any moment. It forgets its books, and its pages stay dirty."""
    books = ("waiting", "reading", "held", "owns", "cached", "borrows", "copying", "saved")
    return step(
        fenced=m.opened,
        mine=lambda t, p: And(m.mine(t, p), m.opened(t)),
        **dict.fromkeys((*books, "saved_whole"), never),
    )
