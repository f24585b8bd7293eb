"""The wording that the formats share."""

from kvfence.findings import Finding, Verdict


def remedy(finding: Finding) -> str:
    return f"{'Fix' if finding.verdict is Verdict.FAIL else 'Next'}: {finding.remedy}"


def notes(finding: Finding) -> list[str]:
    """What follows a finding's summary."""
    lines = []
    if waiver := finding.waiver:
        lines.append(f"Waived until {waiver['expires']}: {waiver['reason']}")
    if finding.remedy:
        lines.append(remedy(finding))
    if finding.untested:
        lines.append(f"Not tested: {'; '.join(finding.untested)}.")
    return lines


def trace(finding: Finding) -> list[str]:
    """The numbered steps that lead to a failure."""
    trace = finding.evidence.get("trace", ()) if finding.is_open else ()
    return [f"{number}. {step['text']}" for number, step in enumerate(trace, 1)]
