"""Findings, arranged by the control that they bear on."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvfence.catalog.controls import matrix
from kvfence.report.documents.evidence import Evidence, gather
from kvfence.report.saved import Run

CREDIT = (
    f"Control ids and titles are from the {matrix().publisher}'s {matrix().name}."
    " The mapping is kvfence's own, and is not an assessment or a certification."
)


@dataclass(frozen=True)
class ControlEvidence(Evidence):
    id: str
    title: str


def map_controls(runs: Sequence[Run]) -> list[ControlEvidence]:
    return [
        ControlEvidence(id=control.id, title=control.title, **vars(gather(runs, control.checks)))
        for control in matrix().controls
    ]
