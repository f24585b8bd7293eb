"""Checks that the guard gives every page back, or restarts, once faults stop."""

from kvfence.protocol import State
from kvfence.protocol.messages import Page, Party
from kvfence.verify.guard.moves import fair_moves, held
from kvfence.verify.guard.world import System, World
from kvfence.verify.world import Move

_MOST_MOVES = 10_000  # past which the sides are answering each other for ever


def recover(
    system: System, world: World, dead: Party | None, known: set[World] | None = None
) -> tuple[World, list[Move], Page | None]:
    """Run one fair schedule, and give its last state, its moves and a page that stays out.

    Every request meets its deadline, and then each hold times out once. That must end the hold,
    unless a rank is dead or a write failed. Only such a hold may stay in quarantine, within the
    budget, or be ended by a restart. `known` gathers the states that recover.
    """
    moves: list[Move] = []
    path = [world]
    while not world.harm and len(moves) < _MOST_MOVES:
        move = next(fair_moves(system, world, dead), None)
        if move is None:
            due = (("time_out", request) for request in held(system, world))
            move = next((each for each in due if each not in moves), None)
        if move is None:
            break
        if known is not None and world in known:
            known.update(path)
            return world, moves, None
        moves.append(move)
        path.append(world := system.apply(world, move))
    nodes = [system.side(world, name).node for name in system.group]
    bounded = world.restarting or all(n.quarantined <= system.scenario.budget for n in nodes)
    for _, page, request in sorted(world.owners):
        room = system.room[request]
        pinned = dead or any(system.has_failed(world, rank, room) for rank in system.ranks)
        if not (pinned and bounded and set(system.states(world, request)) == {State.QUARANTINED}):
            return world, moves, page
    if known is not None:
        known.update(path)
    return world, moves, None
