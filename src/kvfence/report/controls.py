"""Findings, arranged by the control that they bear on."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvfence.catalog.controls import control_matrix
from kvfence.report.assessment import Assessment, assess
from kvfence.report.explanations import checks_for
from kvfence.report.saved import Run

_MATRIX = control_matrix()
CREDIT = (
    f"Control ids and titles are from the {_MATRIX.publisher}'s {_MATRIX.name}."
    " The mapping is kvfence's own, and is not an assessment or a certification."
)


@dataclass(frozen=True)
class ControlAssessment(Assessment):
    id: str
    title: str


def map_controls(runs: Sequence[Run]) -> list[ControlAssessment]:
    return [
        ControlAssessment(id=id, title=title, **vars(assess(runs, _checks(id))))
        for id, title in _MATRIX.titles.items()
    ]


def _checks(control: str) -> list[str]:
    pinned = _MATRIX.order.get(control, [])
    in_turn = iter(pinned)
    return [next(in_turn) if id in pinned else id for id in checks_for("controls", control)]
