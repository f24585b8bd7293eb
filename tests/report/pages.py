"""Results for the tests of merged reports."""

from kvfence.findings import Finding, Location, Report, Severity, Verdict
from kvfence.report.saved import Run

HOSTILE = (
    '"></style></svg><script>document.title="ran"</script><img src=x onerror=alert(1)>'
    " [a](b) ![c](d) *e* `f` | {{ 7 * 7 }} &amp; \x1b[2J\u202e\ud800\n# heading"
)


def finding(verdict="fail", id="prefix-sharing", subject="/v1/completions", **more):
    fields = {"severity": Severity.HIGH, "summary": f"About {id}."} | more
    return Finding(id, Verdict(verdict), subject=subject, **fields)


def run(*findings, name="audit.json", fail_on=Severity.INFO, **target):
    return Run(name, Report(findings, target=target, fail_on=fail_on))


def filled_with(text):
    """Results with `text` in every field that a page shows."""
    evidence = {
        "lengths": [{"tokens": 10, "outcome": text, "seconds": 0.1}],
        "timing": {"client": {"pairs": [[0.1, 0.2]]}},
        "trace": [{"text": text, "faulty": True}],
    }
    shown = {"id": text, "subject": text, "summary": text, "remedy": text, "untested": (text,)}
    waiver = {"waiver": {"reason": text, "expires": text}}
    place = Location(text, 1, text, 1, 30, text)
    node = {"name": text, "pool_tokens": 1, "context_length": 2}
    return [
        run(
            finding(**shown, evidence=evidence, locations=(place,)),
            finding("skipped", **shown, evidence=waiver),
            finding("skipped", **shown),
            name=text,
            url=text,
            stopped=text,
        ),
        run(finding("pass"), command=text, nodes=[node]),
    ]
