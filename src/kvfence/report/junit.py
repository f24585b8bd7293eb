"""JUnit XML, for a CI system's test tab: each finding is a test case."""

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kvfence.findings import Finding, Report, Verdict
from kvfence.report import prose
from kvfence.report.deployments import by_cause
from kvfence.text import printable

_TAGS = {Verdict.FAIL: "failure", Verdict.INCONCLUSIVE: "error", Verdict.SKIPPED: "skipped"}
_NONCHARACTERS = re.compile("[\ufffe\uffff]")


def render(report: Report) -> str:
    report = by_cause(report)
    command = report.command
    counts = Counter(finding.verdict for finding in report.findings)
    totals = {
        "name": f"kvfence {command}",
        "tests": str(len(report.findings)),
        "failures": str(counts[Verdict.FAIL]),
        "errors": str(counts[Verdict.INCONCLUSIVE]),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(counts[Verdict.SKIPPED]))
    seen: Counter[str] = Counter()
    for finding in report.findings:
        name = _text(f"{finding.id}: {finding.subject}")
        seen[name] += 1
        # Some systems keep only one case of a name, which could let a pass hide a failure.
        name += f" ({seen[name]})" if seen[name] > 1 else ""
        _fill(SubElement(suite, "testcase", name=name, classname=f"kvfence.{command}"), finding)
    indent(root)
    # Character references keep it valid whatever the encoding of standard output.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "us-ascii").decode()}\n'


def _fill(case: Element, finding: Finding) -> None:
    places = [f"{at.file}:{at.line} {at.note}".rstrip() for at in finding.locations]
    notes = prose.notes(finding)
    result = SubElement(case, _TAGS.get(finding.verdict, "system-out"))
    result.text = "\n".join(map(_text, [finding.summary, *places, *prose.trace(finding), *notes]))
    if finding.verdict is not Verdict.PASS:
        result.set("message", _text(notes[0] if finding.waiver else finding.summary))
    if finding.is_open:
        result.set("type", finding.severity)


def _text(text: str) -> str:
    return _NONCHARACTERS.sub("\ufffd", printable(text))
