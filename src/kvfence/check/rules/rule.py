"""What a rule is, and how its verdicts on many nodes become a few findings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvfence.check.facts import Node, Position
from kvfence.check.inventory import Inventory
from kvfence.check.redact import locate
from kvfence.findings import Finding, Severity, Verdict

_NODES_SHOWN = 3


@dataclass(frozen=True)
class Result:
    """A verdict on one node. Those that read the same become one finding."""

    node: Node
    verdict: Verdict
    summary: str
    remedy: str = ""
    at: Sequence[Position | None] = ()
    severity: Severity | None = None  # where it is not the rule's own
    untested: tuple[str, ...] = ()
    # `evidence` must be the same wherever the words are. `detail` is kept for each node.
    evidence: Mapping[str, Any] = field(default_factory=dict)
    detail: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity
    check: (
        Callable[[Inventory], Iterable[Result]] | None
    )  # None if it needs more than the inventory
    skipped: str = ""  # why, when it applies to no node

    def findings(self, results: Iterable[Result]) -> Iterator[Finding]:
        groups = defaultdict(list)
        for r in _with_passes_folded(list(results)):
            groups[r.verdict, r.severity, r.summary, r.remedy, r.untested].append(r)
        return map(self._merged, groups.values())

    def _merged(self, group: list[Result]) -> Finding:
        first = group[0]
        each = list({id(result.node): result for result in group}.values())
        names = list(dict.fromkeys(result.node.name for result in each))
        rest = len(names) - _NODES_SHOWN
        subject = ", ".join(names[:_NODES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
        places = (at for result in each[:_NODES_SHOWN] for at in _places(result))
        return Finding(
            self.id,
            first.verdict,
            first.severity or self.severity,
            subject,
            first.summary,
            {**first.evidence, "nodes": [{"name": r.node.name, **r.detail} for r in each]},
            first.remedy,
            first.untested,
            tuple(map(locate, dict.fromkeys(places))),
        )


def _with_passes_folded(results: list[Result]) -> list[Result]:
    """Beside an open finding, a pass in its own words would read as a contradiction."""
    troubled = {id(r.node) for r in results if r.verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE)}
    if not troubled:
        return results
    passes = [r for r in results if r.verdict is Verdict.PASS and id(r.node) not in troubled]
    count = len({id(r.node) for r in passes})
    summary = f"The rule passes on {count:,} other {'node' if count == 1 else 'nodes'}."
    untested = tuple(dict.fromkeys(what for r in passes for what in r.untested))
    return [
        *(r for r in results if r.verdict is not Verdict.PASS),
        *(replace(r, summary=summary, untested=untested) for r in passes),
    ]


def _places(result: Result) -> list[Position]:
    """What is wrong by its absence is shown at the node itself."""
    if result.verdict in (Verdict.PASS, Verdict.SKIPPED):
        return []
    return [at for at in result.at if at] or [result.node.at]
