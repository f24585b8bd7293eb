import io
from dataclasses import replace

import pytest
from rich.console import Console

from kvfence.findings import Finding, Report, Severity, Verdict
from kvfence.report import junit, sequence, terminal


def step(source, label, target=None, faulty=False):
    return {"text": label, "source": source, "target": target, "label": label, "faulty": faulty}


TRACE = [
    step("router", "Open A", "rank 0"),
    step("decode", "time out A", faulty=True),
    step("rank 0", "A into page 0", "decode"),
]
FAIL = Finding("protocol-search", Verdict.FAIL, Severity.HIGH, "race", "It leaks", {"trace": TRACE})


def drawn(content, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=100, color_system=None).print(content)
    file.seek(0)
    return [line.rstrip() for line in file]


def test_the_diagram_has_a_column_a_party_and_a_row_a_step():
    assert drawn(sequence.Diagram(TRACE), "ascii") == [
        "     router               decode               rank 0",
        "   1    | Open A -------------------------------->|",
        "!  2    |                    * time out A         |",
        "   3    |                    |<---- A into page 0 |",
    ]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_the_diagram_fits_80_columns(ranks):
    trace = [step(f"rank {n}", "x" * 90, to) for n in range(ranks) for to in (None, "decode")]
    lines = drawn(sequence.Diagram(trace))
    assert len(lines) == len(trace) + 1
    assert max(map(len, lines)) <= 80


def test_mermaid_keeps_a_label_as_text():
    assert sequence.mermaid([step("router", "a;b\n", "decode", True)]).splitlines() == [
        "sequenceDiagram",
        "    participant p0 as router",
        "    participant p1 as decode",
        "    p0->>p1: 1. a#59;b\\n",
        "    Note over p1: the fault",
    ]


def test_only_a_failure_tells_its_story():
    failed = Report((FAIL,), target={"command": "verify"})
    assert "!  2. time out A" in drawn(terminal.render(failed))
    passed = replace(failed, findings=(replace(FAIL, verdict=Verdict.PASS),))
    assert drawn(terminal.render(passed)) == ["PASS protocol-search race It leaks", "", "1 pass."]
    assert "time out A" in junit.render(failed)
    assert "time out A" not in junit.render(passed)
