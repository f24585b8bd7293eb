"""The theorem, and the inductive invariant that implies it."""

from z3 import And, AtMost, Implies, Not, Or

from kvfence.verify.logic import Formula, State, Term, every, never, no, some
from kvfence.verify.model import VARIABLE, allowed, whole

THEOREM = (
    "Decode never reads a page written for another request, "
    "other than a prefix of its own scope or the public one."
)


def theorem(m: State) -> Formula:
    def only(p: Term, u: Term) -> Formula:
        written = some(lambda r: m.holds(p, r, u))
        return And(written, whole(m, p, u), no(lambda r, v: And(m.holds(p, r, v), v != u)))

    def reads_safely(t: Term, p: Term, u: Term) -> Formula:
        return And(
            Implies(Or(m.mine(t, p), m.owns(t, p)), only(p, t)),
            Implies(m.borrows(t, p, u), And(allowed(m, t, u), only(p, u))),
        )

    return every(lambda t, p, u: Implies(m.reading(t), reads_safely(t, p, u)))


def initial(m: State) -> State:
    """Nothing has happened, and the pages hold nothing that any of these requests may read."""
    return State(**{**vars(m), **dict.fromkeys(VARIABLE, never)})


def invariant(m: State) -> dict[str, Formula]:
    def pending(t: Term) -> Formula:
        return Or(m.waiting(t), m.held(t))

    def live(t: Term) -> Formula:
        return Or(pending(t), m.reading(t))

    def announced(t: Term) -> Formula:
        return And(m.opened(t), some(lambda r: m.party(t, r)))

    return {
        "a page has one owner": every(
            lambda t, u, p: Implies(And(m.owns(t, p), m.owns(u, p)), t == u)
        ),
        "a cached page has one author and no owner": every(
            lambda t, u, p: Implies(
                m.cached(p, u), And(Not(m.owns(t, p)), Implies(m.cached(p, t), t == u))
            )
        ),
        "a live ticket is in one state, announced and not fenced": every(
            lambda t: And(
                AtMost(m.waiting(t), m.held(t), m.reading(t), 1),
                Implies(live(t), And(announced(t), Not(m.fenced(t)))),
                Implies(m.fenced(t), m.opened(t)),
            )
        ),
        "a ticket owns all its reserved pages until it reads them or ends": every(
            lambda t, p: Implies(Or(Not(m.opened(t)), pending(t)), m.mine(t, p) == m.owns(t, p))
        ),
        "a reader keeps its reserved pages": every(
            lambda t, p: Implies(
                And(m.reading(t), m.mine(t, p)), Or(m.owns(t, p), m.borrows(t, p, t))
            )
        ),
        "pages stay reserved while a rank can write them": every(
            lambda t, r, p: Implies(
                And(m.opened(t), m.mine(t, p), m.party(t, r)),
                Or(pending(t), m.drained(t, r), m.fenced(t)),
            )
        ),
        "a reader's ranks have drained": every(
            lambda t, r: Implies(And(m.reading(t), m.party(t, r)), m.drained(t, r))
        ),
        "a write goes from a pinned source to a reserved page, before its rank drains": every(
            lambda t, r, p, s: Implies(
                m.in_flight(t, r, p, s),
                And(
                    m.opened(t),
                    m.mine(t, p),
                    m.party(t, r),
                    m.pinned(t, r, s),
                    Not(m.drained(t, r)),
                ),
            )
        ),
        "a pinned source holds its ticket's data": every(
            lambda t, r, s, u: Implies(m.pinned(t, r, s), m.source_holds(r, s, u) == (u == t))
        ),
        "a page holds one ticket's data at most": every(
            lambda p, r, r2, t, u: Implies(And(m.holds(p, r, t), m.holds(p, r2, u)), t == u)
        ),
        "what landed stays while its ticket waits": every(
            lambda t, r, p: Implies(
                m.landed(t, r, p),
                And(m.opened(t), m.mine(t, p), Implies(m.waiting(t), m.holds(p, r, t))),
            )
        ),
        "a rank claims only what landed": every(
            lambda t, r, p: Implies(m.claims(t, r, p), m.landed(t, r, p))
        ),
        "a reader's own pages are whole": every(
            lambda t, p: Implies(And(m.reading(t), m.owns(t, p)), whole(m, p, t))
        ),
        "a cached page is whole": every(
            lambda p, u: Implies(m.cached(p, u), And(announced(u), whole(m, p, u)))
        ),
        "a borrowed page is cached, and of a scope that its reader may read": every(
            lambda t, p, u: Implies(m.borrows(t, p, u), And(m.cached(p, u), allowed(m, t, u)))
        ),
        "a page being copied is cached": every(
            lambda p, u: Implies(m.copying(p, u), m.cached(p, u))
        ),
        "a host copy is whole": every(
            lambda p, u: Implies(m.saved(p, u), And(announced(u), m.saved_whole(p, u)))
        ),
    }
