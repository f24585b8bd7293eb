import io
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from kvfence.findings import Finding, Location, Report, Severity, Verdict
from kvfence.report import terminal

FAIL = Finding("pool", Verdict.FAIL, Severity.CRITICAL, "prefill", "too small", remedy="Grow it.")


def drawn(*findings, width=80, encoding="utf-8", fail_on=Severity.INFO, **target):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    report = Report(findings, target={"command": "check", **target}, fail_on=fail_on)
    Console(file=file, width=width, color_system=None).print(terminal.render(report))
    file.seek(0)
    return "\n".join(line.rstrip() for line in file).strip("\n")


def test_a_finding_reads_like_a_compiler_error():
    at = Location("prefill.log", 60, "pool=512, context=2048", 0, 8, "the pool")
    assert drawn(replace(FAIL, locations=(at,))).splitlines() == [
        "critical[pool]: too small",
        "  ┌─ prefill.log:60",
        "60│ pool=512, context=2048",
        "  │ ^^^^^^^^ the pool",
        "  = On: prefill",
        "  = Fix: Grow it.",
        "",
        "1 fail.",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("width", [40, 80])
@pytest.mark.parametrize(
    "before", ["\ta\tb ", "模型 ", "\x1b[31m\u202e", "e\u0301 ", "x" * 500, "模" * 99, "[red]"]
)
def test_carets_stay_under_their_text(before, width, encoding):
    at = Location("f", 1234, f"{before}MARK{' y' * 200}", len(before), len(before) + 4)
    text = drawn(replace(FAIL, locations=(at,)), width=width, encoding=encoding)
    line, carets = text.splitlines()[2:4]
    assert cell_len(line[: line.index("MARK")]) == carets.index("^")
    assert carets.count("^") == 4
    assert "\x1b" not in text


def test_long_lists_are_cut_and_counted():
    requests = [{"time": "10:00", "id": f"r{n}x", "tokens": 600} for n in range(25)]
    finding = replace(
        FAIL,
        locations=tuple(Location("f", n) for n in range(1, 8)),
        evidence={"window": {"from": "09:00", "to": "11:00"}, "requests": requests},
    )
    text = drawn(finding, nodes=[{"name": f"n{n}", "pool_tokens": 2048} for n in range(30)])
    for shown in ("3 more:", "18 more nodes", "09:00 to 11:00", "r19x", "20 of 25", "2,048"):
        assert shown in text
    assert "r20x" not in text


def test_the_worst_comes_first_and_a_waived_finding_stays():
    waiver = {"reason": "lab only", "expires": "2030-01-01", "verdict": "fail"}
    text = drawn(
        *(replace(FAIL, verdict=verdict) for verdict in reversed(Verdict)),
        replace(FAIL, verdict=Verdict.SKIPPED, evidence={"waiver": waiver}),
    )
    labels = [line.split("[")[0] for line in text.splitlines() if "[pool]" in line]
    assert labels == ["critical", "inconclusive", "waived", "pass", "skipped"]
    assert "Waived until 2030-01-01: lab only" in text


def test_a_pass_names_its_nodes_while_the_rule_fails_on_others():
    passed = replace(FAIL, verdict=Verdict.PASS, subject="decode", summary="It fits.")
    assert "pass[pool]: It fits. Only on: decode" in drawn(FAIL, passed)
    assert "Only on" not in drawn(passed)


@pytest.mark.parametrize(("verdict", "status"), [(Verdict.FAIL, 1), (Verdict.INCONCLUSIVE, 3)])
def test_fail_on_changes_the_status_and_hides_nothing(verdict, status):
    finding = replace(FAIL, verdict=verdict, severity=Severity.MEDIUM)
    assert Report((finding,), fail_on=Severity.MEDIUM).exit_status == status
    assert Report((finding,), fail_on=Severity.HIGH).exit_status == 0
    text = drawn(finding, fail_on=Severity.HIGH)
    assert "too small" in text
    assert text.endswith("ignores 1 below --fail-on high.")
