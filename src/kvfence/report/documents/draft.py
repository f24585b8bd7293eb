"""Fills a document's template. Every value is escaped on its way in, unless it is marked safe."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from kvfence.catalog.topics import TopicKind, topics
from kvfence.findings import Verdict
from kvfence.report.documents.controls import CREDIT, map_controls
from kvfence.report.documents.disclosure import failures
from kvfence.report.documents.evidence import Evidence, gather, weight
from kvfence.report.documents.runs import describe, summary
from kvfence.report.explanations import checks_for, explanations
from kvfence.report.markup import escape
from kvfence.report.saved import Run


def draft(kind: str, runs: Sequence[Run]) -> str:
    deployment = [run for run in runs if run.command != "verify"]
    environment = Environment(
        loader=PackageLoader("kvfence.report.documents"),
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(f"{kind}.md.j2").render(
        runs=runs,
        credit=CREDIT,
        deployment=deployment,
        others=_beside_the_threats(deployment),
        explanations=explanations(),
        map_controls=map_controls,
        topics=_topics,
        gather=gather,
        failures=failures,
        describe=describe,
        summary=summary,
    )


def _topics(kind: TopicKind) -> list[dict[str, object]]:
    return [
        {"title": topic.title, "text": topic.text, "checks": checks_for(kind, id)}
        for id, topic in topics()[kind].items()
    ]


def _beside_the_threats(deployment: Sequence[Run]) -> Evidence:
    """The deployment's open findings that no threat names, which a list must not lose."""
    named = {id for id, entry in explanations().items() if entry.threats}
    unsettled = {
        finding.id
        for run in deployment
        for finding in run.report.findings
        if weight(finding) in (Verdict.FAIL, Verdict.INCONCLUSIVE)
    }
    return gather(deployment, sorted(unsettled - named))
