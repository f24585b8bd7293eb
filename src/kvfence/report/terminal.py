"""A report for a person. Every string goes in as plain text, never as markup."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvfence.findings import ExitStatus, Finding, Report, Severity, Verdict, worst_first
from kvfence.report import deployments, diagnostic, nodes, prose, verification
from kvfence.report.causes import once_each
from kvfence.report.diagnostic import STYLES
from kvfence.text import printable


def render(report: Report) -> RenderableType:
    if report.command == "verify":
        return Group(*verification.draw(report.findings), _totals(report))
    report = deployments.by_cause(report)
    is_check = report.command == "check"
    parts = _check(report) if is_check else _audit(report)
    if skipped := list(_skipped(report.findings, is_check)):
        parts += [*skipped, Text()]
    return Group(*parts, _totals(report))


def _check(report: Report) -> list[RenderableType]:
    parts = list(nodes.draw(report.target, deployments.lines(report)))
    findings = worst_first(report.findings)
    for finding in once_each(findings):
        if finding.is_open or finding.waiver:
            parts += [*diagnostic.draw(finding), Text()]
    mixed = {f.id for f in findings if f.is_open or f.waiver}
    if passes := [_pass(f, f.id in mixed) for f in findings if f.verdict is Verdict.PASS]:
        parts += [*passes, Text()]
    return parts


def _pass(finding: Finding, open_elsewhere: bool) -> Text:
    only = f" Only on: {diagnostic.few(finding.names)}" if open_elsewhere else ""
    return diagnostic.headline(finding) + printable(only)


def _audit(report: Report) -> list[RenderableType]:
    parts: list[RenderableType] = [_verdict(report), Text(printable(_heading(report.target)))]
    if stopped := report.target.get("stopped"):
        parts.append(Text(printable(f"The audit stopped early: {stopped}."), "yellow"))
    parts.append(Text())
    for finding in report.findings:
        if finding.waiver or (finding.is_open and finding.locations):
            parts += [*diagnostic.draw(finding), Text()]
        elif finding.verdict is not Verdict.SKIPPED:
            parts += [diagnostic.title(finding), _details(finding), Text()]
    return parts


def _verdict(report: Report) -> Text:
    """The whole audit's verdict, and the probes that decide it."""
    worst = {ExitStatus.FAILED: Verdict.FAIL, ExitStatus.INCONCLUSIVE: Verdict.INCONCLUSIVE}
    verdict = worst.get(report.exit_status, Verdict.PASS)
    probes = ", ".join(dict.fromkeys(f.id for f in report.findings if f.verdict is verdict))
    return Text(printable(f"Verdict: {verdict} ({probes})"), STYLES[verdict])


def _heading(target: dict[str, Any]) -> str:
    context = target.get("context_length")
    facts = [target.get("url"), target.get("model"), context and f"context {context:,}"]
    return "  ".join(filter(None, facts))


def _skipped(findings: Iterable[Finding], check: bool) -> Iterator[Text]:
    """A line for each reason, since most reasons hold for many findings."""
    by_reason = defaultdict(list)
    for finding in findings:
        if finding.verdict is Verdict.SKIPPED and not finding.waiver:
            by_reason[finding.summary].append(finding)
    for reason, group in by_reason.items():
        ids = ", ".join(dict.fromkeys(f.id for f in group))
        subjects = ", ".join(dict.fromkeys(f.subject for f in group))
        if check:
            names = diagnostic.few(name for f in group for name in f.names)
            line = f"skipped[{ids}] {names}: {reason}"
        else:
            line = f"SKIPPED {ids} on {subjects}: {reason}"
        yield Text(printable(line), "dim")


def _details(finding: Finding) -> Table:
    rows = [("", finding.summary)]
    if finding.verdict is not Verdict.PASS:
        rows += [("·", span) for span in _spans(finding.evidence.get("lengths", []))]
    leaks = finding.evidence.get("leaks", [])[:3]
    rows += [("·", f"Reply: {leak['reply']}") for leak in leaks if "reply" in leak]
    return diagnostic.marked_rows([*rows, *(("=", note) for note in prose.notes(finding))])


def _spans(lengths: list[dict[str, Any]]) -> Iterator[str]:
    """Neighbouring lengths with one outcome, a line each."""
    for outcome, group in groupby(lengths, key=lambda row: row["outcome"]):
        rows = list(group)
        ends = dict.fromkeys(f"{row['tokens']:,}" for row in (rows[0], rows[-1]))
        times = [f"{row['seconds']:.2f}" for row in (rows[0], rows[-1])][: len(ends)]
        yield f"{outcome:<10} {' to '.join(ends)} tokens, {' to '.join(times)} s"


def _totals(report: Report) -> Text:
    counts = Counter(finding.verdict for finding in report.findings if not finding.waiver)
    verdicts = [Text(f"{counts[v]} {v}", STYLES[v]) for v in Verdict if counts[v]]
    if waived := len(report.findings) - counts.total():
        verdicts.append(Text(f"{waived} waived"))
    line, cost = Text(", ").join(verdicts) + ".", report.cost
    if report.command == "audit":
        line += f" {cost.requests:,} requests, {cost.prompt_tokens:,} prompt tokens."
    if report.fail_on is not Severity.INFO:
        below = sum(f.is_open and not report.counts(f) for f in report.findings)
        line += f" The exit status ignores {below} below --fail-on {report.fail_on}."
    return line
