"""Each move of the guard's hand-over as a step of a trace."""

from collections.abc import Iterable
from dataclasses import replace

from kvfence.guard.handover import Action, Envelope, Forget, Quiet, Read, Release
from kvfence.protocol import DECODE, Drained, Restart
from kvfence.protocol.messages import Party
from kvfence.verify.guard.world import Chunk, System, World
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import Move

_DECODE = {
    "open": "Decode opens {} in room {room}",
    "reserve": "Decode reserves page {1} for {0}",
    "check": "Decode checks {}'s seals",
    "finish": "Decode finishes {}",
    "abort": "Decode gives up on {}",
    "stop": "Decode's other ranks end {} too",
    "time_out": "The hold on {}'s page times out",
}


def describe(system: System, world: World, moves: Iterable[Move]) -> list[TraceStep]:
    lines = []
    for move in moves:
        system.log = []
        world = system.apply(world, move)
        outcome = [text for row in system.log if (text := _outcome(*row))]
        system.log = None
        line = _event(system, move)
        text = ". ".join(part[0].upper() + part[1:] for part in (line.text, *outcome))
        lines.append(replace(line, text=f"{text}."))
    return lines


def _event(system: System, move: Move) -> TraceStep:
    match move:
        case ("deliver", envelope, _):
            text = f"{envelope.to} gets {_envelope(envelope)} from {envelope.sender}"
            label = f"{type(envelope.message).__name__} {envelope.attempt}"
            return TraceStep(text, envelope.sender, label, envelope.to)
        case ("lose", envelope):
            return TraceStep(f"{_envelope(envelope)} is lost", envelope.sender, "loss")
        case ("learn", (rank, request, page)):
            text = f"the engine tells {rank} that {request}'s room is written to page {page}"
            return TraceStep(text, DECODE, f"page {page} for {request}", rank)
        case ("begin", prompt, number, (rank, _, page)):
            text = f"{rank} asks to write chunk {number} of {prompt} to page {page}"
            return TraceStep(text, rank, f"begin {prompt}")
        case ("land", chunk):
            label = f"{chunk.prompt} into page {chunk.to.page}"
            return TraceStep(f"{_chunk(chunk)} lands", chunk.to.rank, label, DECODE)
        case ("fail_chunk", chunk):
            text = f"{_chunk(chunk)} fails, and may still land"
            return TraceStep(text, chunk.to.rank, "write failed")
        case ("fail", rank, prompt):
            return TraceStep(f"{rank} gives up on {prompt}", rank, f"fail {prompt}")
        case ("sent", rank, prompt):
            return TraceStep(f"{rank} finishes {prompt}", rank, f"finish {prompt}")
        case ("announce", name, request):
            text = f"{name} tells its group that nothing can land for {request}"
            return TraceStep(text, name, f"quiet {request}")
        case (kind, request, *more):
            text = _DECODE[kind].format(request, *more, room=system.room[request])
            return TraceStep(text, DECODE, f"{kind.replace('_', ' ')} {request}")
    return TraceStep("decode restarts, so no earlier write can land", DECODE, "restart")


def _outcome(name: Party, action: Action) -> str:
    match action:
        case Envelope():
            return f"{name} sends {_envelope(action)} to {action.to}"
        case Forget():
            return f"{name} forgets where to write"
        case Read():
            return f"{name} starts to read"
        case Quiet():
            return f"{name} expects no more writes"
        case Release(_, (page,)):
            return f"{name} frees page {page}"
        case Restart():
            return f"{name} asks for a restart"
    return ""


def _envelope(envelope: Envelope) -> str:
    message = envelope.message
    sealed = "sealed " if isinstance(message, Drained) and message.written else ""
    return f"{envelope.attempt}'s {sealed}{type(message).__name__}"


def _chunk(chunk: Chunk) -> str:
    return f"{chunk.to.rank}'s chunk {chunk.number} of {chunk.prompt}"
