"""What a rule, probe, claim or advisory means, for `explain`, the reports and the docs."""

from collections.abc import Collection
from dataclasses import dataclass
from inspect import cleandoc

from kvfence.catalog.controls import control_matrix
from kvfence.catalog.topics import topics


@dataclass(frozen=True, kw_only=True)
class Explanation:
    title: str  # the fault, in one line
    text: str  # Markdown paragraphs, which may be indented like a docstring
    remedy: str = ""  # in general: a finding's own remedy can be more exact
    controls: tuple[str, ...] = ()  # those that it bears on, by their ids in controls.toml
    # What it tests, by the ids in topics.toml.
    threats: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    clauses: tuple[str, ...] = ()
    optional: bool = False  # about a program that not all run, so no result is no gap
    order: int = 1000  # its place in a list of its kind

    def __post_init__(self) -> None:
        _require_known("controls", self.controls, control_matrix().titles)
        for kind, known in topics().items():
            _require_known(kind, getattr(self, kind), known)

    @property
    def markdown(self) -> str:
        fix = f"\n\n**Fix.** {cleandoc(self.remedy).strip()}" if self.remedy else ""
        return cleandoc(self.text).strip() + fix


def _require_known(kind: str, ids: tuple[str, ...], known: Collection[str]) -> None:
    if not set(ids) <= set(known):
        raise ValueError(f"{kind}={ids!r} must be a tuple of these ids: {', '.join(known)}")
