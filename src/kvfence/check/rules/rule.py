"""What a rule is, and how its verdicts on many nodes become a few findings."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypedDict

from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Position
from kvfence.check.inventory import Inventory
from kvfence.check.redact import locate
from kvfence.findings import Finding, Location, Severity, Verdict

WHOLE = "deployment"  # the subject of a finding that is about no one node
_NODES_SHOWN = 3


class Fields(TypedDict):
    """Accepts any TypedDict and no plain dict, so a rule must give its evidence a type."""


@dataclass(frozen=True)
class Result:
    """A rule's verdict on one node: a `Fail`, `Inconclusive`, `Pass` or `Skipped`."""

    verdict: ClassVar[Verdict]
    node: Node
    summary: str
    remedy: str = ""
    at: Sequence[Position | None] = ()
    severity: Severity | None = None  # where it is not the rule's own
    untested: tuple[str, ...] = ()
    # The finding's: it must be the same in all results with the same summary.
    evidence: Fields = field(default_factory=Fields)
    detail: Fields = field(default_factory=Fields)  # this node's, in `evidence.nodes`


class Fail(Result):
    verdict = Verdict.FAIL


class Inconclusive(Result):
    verdict = Verdict.INCONCLUSIVE


class Pass(Result):
    verdict = Verdict.PASS


class Skipped(Result):
    verdict = Verdict.SKIPPED


@dataclass(frozen=True)
class Rule:
    """A check of a deployment's settings and logs, with all that is said about it."""

    id: str
    severity: Severity
    check: Callable[[Inventory], Iterable[Result]] | None  # a result for each node it applies to
    explanation: Explanation
    skipped: str = "The rule applies to no node."  # said if there is none. Empty says nothing

    def run(self, inventory: Inventory) -> list[Finding]:
        """Results that read the same become one finding. A crash is inconclusive."""
        if self.check is None:
            return []
        groups = defaultdict(list)
        try:
            for r in _with_passes_folded(list(self.check(inventory))):
                groups[r.verdict, r.severity, r.summary, r.remedy, r.untested].append(r)
            if groups or not self.skipped:
                return list(map(self._merged, groups.values()))
        except Exception as error:
            # Only the type: the message may quote the input, and so a key.
            summary = f"The rule crashed ({type(error).__name__}), so it shows nothing."
            remedy = "Report this as a bug in kvfence."
            return [self.finding(Verdict.INCONCLUSIVE, WHOLE, summary, remedy)]
        return [self.finding(Verdict.SKIPPED, WHOLE, self.skipped)]

    def finding(
        self,
        verdict: Verdict,
        subject: str,
        summary: str,
        remedy: str = "",
        locations: tuple[Location, ...] = (),
    ) -> Finding:
        return Finding(self.id, verdict, self.severity, subject, summary, {}, remedy, (), locations)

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
