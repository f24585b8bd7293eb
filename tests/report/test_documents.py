import shlex
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from kvfence.catalog.explanations import Explanation
from kvfence.catalog.topics import topics
from kvfence.cli.draft import Document
from kvfence.errors import InputError
from kvfence.findings import Finding, Report, Severity, Verdict
from kvfence.report import json as saved_json
from kvfence.report.controls import CREDIT, map_controls
from kvfence.report.documents.draft import draft
from kvfence.report.explanations import by_kind
from kvfence.report.saved import Run
from kvfence.sim import Fault
from kvfence.wire.messages import Route
from tests.audit.harness import sim

FAIL, UNSURE, PASS, SKIPPED = Verdict
HOSTILE = "x\n\n# h\n```\n<img src=a> ![i](b) [l](c) *e* _u_ `c` ~~s~~ | &lt; \\ \x1b[2J\ud800"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def found(id, verdict, **evidence):
    return Finding(id, verdict, Severity.HIGH, "/v1/completions", f"About {id}.", evidence)


def passed(id, routes=Route):
    return [replace(found(id, PASS), subject=route.path) for route in routes]


def run(*findings, **target):
    return Run("run.json", Report(findings, target=target))


def control(id, *runs):
    return next(each for each in map_controls(runs) if each.id == id)


def test_every_check_has_a_control_and_all_but_the_claims_a_threat():
    for kind in ("probe", "rule", "claim"):
        for id, entry in by_kind()[kind].items():
            if id != "unread-input":  # it weakens every other rule's evidence instead
                assert entry.controls, f"{id} names no control of catalog/controls.toml"
                assert entry.threats or kind == "claim", f"{id} names no threat of topics.toml"
    assert not any(e.threats or e.questions or e.clauses for e in by_kind()["claim"].values())


@pytest.mark.parametrize("field", ["controls", "threats", "questions", "clauses"])
def test_an_unknown_id_is_an_error(field):
    with pytest.raises(ValueError, match=f"{field}=.*nonesuch"):
        Explanation(title="", text="", **{field: ("nonesuch",)})


@pytest.mark.parametrize(
    ("findings", "verdict"),
    [
        ([], None),
        ([found("kv-canary", SKIPPED)], None),
        ([found("cross-canary", PASS)], None),
        ([found("kv-canary", PASS), found("kv-checksum", SKIPPED)], "partial"),
        ([found("kv-canary", PASS), found("kv-checksum", UNSURE)], UNSURE),
        ([found("kv-canary", PASS), found("kv-checksum", SKIPPED, waiver=7)], UNSURE),
        ([found("kv-canary", PASS), found("unread-input", UNSURE)], UNSURE),
        ([found("kv-canary", SKIPPED, waiver={}), found("kv-checksum", FAIL)], FAIL),
    ],
)
def test_a_control_takes_its_worst_evidence(findings, verdict):
    assert control("DSP-23", run(*findings, command="check")).status == verdict


CHAT, REST = [Route.CHAT], [route for route in Route if route is not Route.CHAT]
SKIPS = [replace(finding, verdict=SKIPPED) for finding in passed("prefix-sharing", REST)]


@pytest.mark.parametrize(
    ("runs", "gap"),
    [
        ([run(*passed("prefix-sharing"))], None),
        ([run(*passed("prefix-sharing", REST))], "on /v1/chat/completions."),
        ([run(*passed("prefix-sharing", CHAT), *SKIPS)], None),
        ([run(*passed("prefix-sharing", CHAT)), run(*SKIPS)], "on /v1/completions, /v1/responses"),
        ([run(*passed("prefix-sharing", routes)) for routes in (CHAT, REST)], None),
        ([run(*passed("prefix-sharing")), run(url="http://other")], "on any route in run.json."),
        ([run(*passed("prefix-sharing"), salted=True)], "without the tester's own salts."),
        ([run(*passed("prefix-sharing"), salted=salted) for salted in (True, False)], None),
    ],
)
def test_a_probe_passes_only_if_it_ran_on_every_route_as_a_customer(runs, gap):
    first = draft("questionnaire", runs).split("## ")[1]
    assert f"Measured: **{'partial' if gap else 'pass'}**" in first
    assert f"No result from prefix-sharing {gap}" in first if gap else "No result" not in first


@pytest.mark.parametrize(("evidence", "status"), [({"nodes": ["decode"]}, "partial"), ({}, PASS)])
def test_a_rule_that_was_skipped_on_a_node_is_partial(evidence, status):
    findings = found("engine-advisory", PASS), found("engine-advisory", SKIPPED, **evidence)
    assert control("TVM-06", run(*findings, command="check")).status == status


def test_controls_are_credited_and_a_partial_pass_says_so():
    text = draft("controls", [run(*passed("cross-canary"), *passed("length-boundary"))])
    assert CREDIT in text
    assert "Cloud Security Alliance's AI Controls Matrix 1.1" in CREDIT
    assert "| CCC-02 | Quality Testing | pass |" in text
    assert "| AIS-14 | AI Cache Protection | partial |" in text
    assert "| CEK-12 | Key Rotation | no evidence |" in text


def test_a_proof_of_the_model_clears_no_threat():
    runs = [run(found("protocol-proof", PASS), command="verify")]
    assert draft("threats", runs).count("| not tested |") == len(topics()["threats"])
    assert "TVM-04" not in draft("statement", runs)
    assert control("TVM-04", *runs).status == "partial"


@pytest.mark.parametrize("kind", ["threats", "statement"])
def test_no_open_finding_is_lost(kind):
    assert "About newer-probe." in draft(kind, [run(found("newer-probe", FAIL))])
    assert "Other open" not in draft(kind, [run(found("cross-canary", FAIL))])


def test_the_statement_says_only_what_was_shown():
    text = draft("statement", [run(found("prefix-sharing", FAIL), *passed("response-cache"))])
    assert "A shared prefix cache: fail" in text
    assert "A shared reply cache: pass" in text
    assert "Late writes: not tested" in text
    assert text.count("FILL IN: what is being done") == 1


def test_a_rule_on_litellm_counts_where_it_gave_a_result():
    runs = [run(*passed("response-cache")), run(found("litellm-cache", FAIL), command="check")]
    assert "A shared reply cache: fail" in draft("statement", runs)


def test_a_measurement_stands_under_its_question():
    _, first, second, *_ = draft("questionnaire", [run(found("prefix-sharing", FAIL))]).split("## ")
    assert "Measured: **fail**" in first
    assert "About prefix-sharing." in first
    assert "Measured: **not tested**" in second


@pytest.mark.parametrize("kind", Document)
def test_hostile_text_stays_text(kind):
    def parsed(text):
        finding = Finding("cross-canary", FAIL, Severity.HIGH, text, text, {}, text, (text,))
        target = dict.fromkeys(["model", "provider", "started", "stopped"], text)
        runs = [Run(text, Report((finding, replace(finding, id=text)), target=target))] * 2
        document = draft(kind, runs)
        assert b"\x1b" not in document.encode()
        tokens = MARKDOWN.parse(document)
        return [(t.type, [child.type for child in t.children or ()]) for t in tokens]

    assert parsed(HOSTILE) == parsed("x")


@pytest.mark.parametrize("odd", [None, 7, True, "x", [1], {"a": []}])
def test_odd_fields_give_a_document(odd):
    fields = ["url", "model", "provider", "started", "stopped", "accounts", "context_length"]
    runs = [
        run(found("cross-canary", FAIL, leaks=odd), **dict.fromkeys(fields, odd)),
        run(found("kv-canary", SKIPPED, waiver=odd, nodes=odd), command="check", nodes=odd),
        run(command=odd),
    ]
    assert all(draft(kind, runs).startswith("# ") for kind in Document)


def test_a_disclosure_of_a_real_leak_holds_no_secret_or_text(audit):
    result = audit(sim(Fault.STALE_PAGES), keep_replies=True)
    target = result.report.target | {"url": "http://127.0.0.1:1?key=SECRET"}
    text = draft("disclosure", [Run("a.json", replace(result.report, target=target))])
    assert "reply to a prompt of" in text
    for leak in result.canary.evidence["leaks"]:
        assert leak["fragment"] not in text
        assert leak["reply"] not in text
    assert "SECRET" not in text
    (block,) = (t.content for t in MARKDOWN.parse(text) if t.type == "code_block")
    assert shlex.split(block)[:3] == ["kvfence", "audit", "http://127.0.0.1:1"]
    assert "--probe cross-canary --probe length-boundary --route completions --salted" in block


@pytest.mark.parametrize(
    "runs",
    [[], [run(found("cross-canary", UNSURE))], [run(found("kv-canary", FAIL), command="check")]],
)
def test_only_a_failed_audit_is_disclosed(runs):
    with pytest.raises(InputError, match="no finding of an audit failed"):
        draft("disclosure", runs)


def test_the_command_writes_a_file_but_not_over_its_input(kvfence, tmp_path):
    saved, output = tmp_path / "audit.json", tmp_path / "out.md"
    saved.write_text(saved_json.render(run(found("cross-canary", FAIL)).report))
    assert kvfence("draft", "threats", saved, "--output", saved).status == 2
    assert kvfence("draft", "threats", saved, "--output", output).status == 0
    assert "| Stale pages | fail |" in output.read_text()
    assert kvfence("draft", "clauses", "--output", output).status == 0
    assert "not legal advice" in output.read_text()
