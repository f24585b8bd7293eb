"""Fills a document's template. Every value is escaped on its way in, unless it is marked safe."""

from collections.abc import Sequence

from markupsafe import Markup

from kvfence.catalog.topics import TopicKind, topics
from kvfence.findings import Verdict
from kvfence.report.assessment import Assessment, assess, counted_verdict
from kvfence.report.controls import map_controls
from kvfence.report.documents.disclosure import failures
from kvfence.report.explanations import checks_for, explanations
from kvfence.report.markup import escape
from kvfence.report.runs import summary
from kvfence.report.saved import Run
from kvfence.report.template import template


def draft(kind: str, runs: Sequence[Run]) -> str:
    deployment = [run for run in runs if run.command != "verify"]
    return template(f"documents/{kind}.md.j2", _escaped).render(
        runs=runs,
        deployment=deployment,
        others=_without_a_threat(deployment),
        explanations=explanations(),
        map_controls=map_controls,
        topics=_topics,
        assess=assess,
        failures=failures,
        summary=summary,
    )


def _topics(kind: TopicKind) -> list[dict[str, object]]:
    return [
        {"title": topic.title, "text": topic.text, "checks": checks_for(kind, id)}
        for id, topic in topics()[kind].items()
    ]


def _without_a_threat(deployment: Sequence[Run]) -> Assessment:
    """The deployment's open findings that no threat names, which a list must not lose."""
    named = {id for id, entry in explanations().items() if entry.threats}
    unsettled = {
        finding.id
        for run in deployment
        for finding in run.report.findings
        if counted_verdict(finding) in (Verdict.FAIL, Verdict.INCONCLUSIVE)
    }
    return assess(deployment, sorted(unsettled - named))


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else escape(value)
