"""The reference to the rules, the probes and the advisories."""

from collections.abc import Iterator

from docgen.markdown import table
from kvfence.audit.probes import PROBES
from kvfence.catalog.advisories import advisories
from kvfence.catalog.engines import engines
from kvfence.check.rules import RULES
from kvfence.report.explanations import by_kind
from kvfence.wire.messages import Route


def rules() -> Iterator[str]:
    yield "The catalogue ends at SGLang {sglang} and vLLM {vllm}.\n".format_map(engines().newest)
    rows = ((f"[`{id}`](#{id})", r.severity, r.explanation.title) for id, r in RULES.items())
    yield from table(("Rule", "Severity", "Reports when"), rows)
    yield from (f"\n## {id}\n\n{rule.explanation.markdown}" for id, rule in RULES.items())


def probes() -> Iterator[str]:
    entries = by_kind()["probe"].items()
    rows = (
        (f"[`{id}`](#{id})", p.severity, entry.title, _routes(p.routes), p.accounts)
        for id, entry in entries
        for p in [PROBES[id]]
    )
    yield from table(("Probe", "Severity", "Fails when", "Routes", "Accounts"), rows)
    yield from (f"\n### {id}\n\n{entry.markdown}" for id, entry in entries)


def _routes(routes: tuple[Route, ...]) -> str:
    return "all" if routes == tuple(Route) else ", ".join(routes)


def advisory_table() -> list[str]:
    rows = ((f"`{a.id}`", a.releases, a.severity, a.title, a.source) for a in advisories())
    return table(("Id", "Affects", "Severity", "Fault", "Source"), rows)
