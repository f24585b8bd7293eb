"""Seeded runs of the guard's hand-over, through the search's moves in worlds too large for it."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from kvfence.protocol import DECODE
from kvfence.protocol.messages import Party
from kvfence.verify import trace
from kvfence.verify.guard.moves import every_move
from kvfence.verify.guard.recovery import recover
from kvfence.verify.guard.scenarios import Scenario
from kvfence.verify.guard.trace import describe
from kvfence.verify.guard.world import Sides, System
from kvfence.verify.snapshots import InPlace
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import Move

REQUESTS = 8  # in a run
_STEPS = 500  # in a run, at most

# How likely a move is at most, beside an ordinary one. Each run draws its own mix.
_WEIGHTS = {
    "lose": 0.02,
    "repeat": 0.3,
    "abort": 0.015,
    "fail": 0.001,
    "fail_chunk": 0.03,
    "time_out": 0.1,
    "land": 1.0,
    "learn": 1.0,
    "begin": 0.5,
}
_CRASHES = 0.15  # of runs


@dataclass
class StressResult:
    requests: int = 0  # how many were opened
    counts: Counter[str] = field(default_factory=Counter)  # of each kind of move
    trace: list[TraceStep] = field(default_factory=list)  # of the first run that failed


def stress(sides: Sides, runs: int, seed: int) -> StressResult:
    random, result = Random(seed), StressResult()
    for _ in range(runs):
        if not result.trace:
            _run(sides, random, result)
    return result


def _scenario(random: Random) -> Scenario:
    return Scenario(
        "stress",
        rooms=tuple(random.randrange(1, REQUESTS) for _ in range(REQUESTS)),
        prefill_ranks=random.randint(1, 3),
        decode_ranks=random.randint(1, 3),
        chunks=random.randint(1, 3),
        pages=random.randint(1, 4),
        budget=random.randint(0, 2),
        too_long=tuple(n for n in range(REQUESTS) if random.random() < 0.03),
    )


def _run(sides: Sides, random: Random, result: StressResult) -> None:
    system = System(sides, scenario := _scenario(random), InPlace())
    weights = {kind: most * random.uniform(0.05, 1) for kind, most in _WEIGHTS.items()}
    crash = random.randrange(_STEPS // 4) if random.random() < _CRASHES else None
    dead: Party | None = None
    world, moves = system.start(), list[Move]()
    while len(moves) < _STEPS and not world.harm:
        if len(world.opened) == REQUESTS and not world.owners and not world.network:
            break
        if len(moves) == crash:
            dead = system.ranks[0]
            result.counts["crash"] += 1
        choices = [each for move in every_move(system, world, dead) for each in _variants(move)]
        if not choices:
            break
        ((kind, move),) = random.choices(choices, [weights.get(kind, 1) for kind, _ in choices])
        result.counts["served" if kind == "finish" else kind] += 1
        moves.append(move)
        world = system.apply(world, move)
    result.requests += len(world.opened)
    world, last, page = recover(system, world, dead)
    if world.harm or page is not None:
        system = System(sides, scenario, InPlace())
        lines = describe(system, system.start(), [*moves, *last])
        if dead:
            lines[crash:crash] = trace.faults(frozenset(), dead)
        end = trace.ending(world.harm) if world.harm else trace.lost(DECODE, page or 0)
        result.trace = [*lines, end]


def _variants(move: Move) -> list[tuple[str, Move]]:
    if move[0] != "deliver":
        return [(move[0], move)]
    envelope = move[1]
    return [
        ("deliver", ("deliver", envelope, True)),
        ("repeat", move),
        ("lose", ("lose", envelope)),
    ]
