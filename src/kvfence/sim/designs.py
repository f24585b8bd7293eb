"""Which of the protocol's designs the simulator runs for each transfer fault."""

from dataclasses import replace
from typing import TypeVar, cast

from kvfence.protocol.designs import DESIGNS, SOUND, Design
from kvfence.sim.config import SimConfig
from kvfence.sim.faults import FAULT_DESIGNS

_Part = TypeVar("_Part")


def design_for(config: SimConfig) -> Design:
    """The designs of all the transfer faults in one. A guard leaves only prefill faulty."""
    chosen = [DESIGNS[name] for fault, name in FAULT_DESIGNS.items() if fault in config.faults]
    if not chosen:
        return SOUND
    design = Design(
        "+".join(design.name for design in chosen),
        " ".join(design.summary for design in chosen),
        decode=_compose(SOUND.decode, [design.decode for design in chosen]),
        rank=_compose(SOUND.rank, [design.rank for design in chosen]),
        router=_compose(SOUND.router, [design.router for design in chosen]),
    )
    return replace(design, decode=SOUND.decode, router=SOUND.router) if config.guard else design


def _compose(sound: type[_Part], variants: list[type[_Part]]) -> type[_Part]:
    """Each variant overrides a different decision, so a class can inherit them all."""
    faulty = tuple(variant for variant in variants if variant is not sound)
    if len(faulty) < 2:
        return faulty[0] if faulty else sound
    return cast(type[_Part], type("And".join(each.__name__ for each in faulty), faulty, {}))
