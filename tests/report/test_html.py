import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfence.findings import Severity
from kvfence.report import html, markdown, saved
from kvfence.report import json as plain_json
from kvfence.report.html.charts import charts_of
from kvfence.report.merged import Merged
from kvfence.report.merged import json as merged_json
from kvfence.sim import Fault, SimConfig
from tests.report.pages import HOSTILE, filled_with, finding, run

WAIVED = finding("skipped", evidence={"waiver": {"reason": "One tenant", "expires": "2030-01-01"}})


class Page(HTMLParser):
    def __init__(self, runs):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html.page(runs))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def test_an_audit_is_drawn_alike_from_memory_and_from_its_file(audit, tmp_path):
    config = SimConfig(
        faults=frozenset({Fault.STALE_PAGES}), context_length=4096, prefill_pool=2048
    )
    probes = ("cross-canary", "length-boundary", "prefix-sharing")
    report = audit(config, probes=probes, disruptive=True).report
    path = tmp_path / "audit"
    path.write_text(plain_json.render(report))
    loaded = saved.load(path)
    assert html.render(report) == html.page([loaded])
    lengths, timings, matrix = charts_of(loaded)
    evidence = next(f.evidence for f in report.findings if f.id == "length-boundary")
    lost = next(line for line in lengths.alternative if "content lost" in line)
    assert lost.startswith(f"{evidence['first_bad_tokens']:,} ")
    assert len(timings.alternative) == 3
    assert "/v1/completions fail" in matrix.alternative[0]


def test_the_timings_tell_a_hit_from_a_miss_by_the_clock_that_showed_sharing():
    server = {"pairs": [[0.01, 0.5]], "control_pairs": [[0.02, 0.7]]}
    evidence = {"method": "server", "timing": {"client": {"pairs": [[9, 9]]}, "server": server}}
    assert charts_of(run(finding(evidence=evidence)))[0].alternative == [
        "Sent before by the same account: median 20 ms of 1 timed",
        "Sent before by another account: median 10 ms of 1 timed",
        "Never sent before: median 600 ms of 2 timed",
    ]


def test_the_tightest_pools_are_drawn_and_only_a_short_one_is_marked():
    nodes = [{"name": f"n{i}", "pool_tokens": 119 - i, "context_length": 101} for i in range(20)]
    (picture,) = charts_of(run(command="check", nodes=nodes))
    assert picture.alternative[0] == "n19: a pool of 100 tokens for a context of 101, too small"
    assert sum("too small" in line for line in picture.alternative) == 1
    assert "12 tightest of 20" in picture.caption


def test_a_picture_with_no_data_is_left_out():
    nodes = [{"name": "n", "pool_tokens": None, "context_length": 8}]
    assert "<svg" not in html.page([run(finding(), command="check", nodes=nodes)])


@pytest.mark.parametrize(
    ("runs", "verdict", "status"),
    [
        ([run(finding("pass"), finding("skipped"))], "pass", 0),
        ([run(finding("pass"), WAIVED)], "pass", 0),
        ([run(finding("inconclusive")), run(finding("fail"))], "fail", 1),
        ([run(finding("pass")), run(finding("inconclusive"))], "inconclusive", 3),
        ([run(finding("pass")), run()], "inconclusive", 3),
        ([run(finding("skipped"))], "inconclusive", 3),
        ([run(WAIVED)], "inconclusive", 0),
        ([run(finding("fail"), fail_on=Severity.CRITICAL)], "fail", 0),
    ],
)
def test_only_what_passed_is_shown_as_a_pass(runs, verdict, status):
    assert f'<header class="{verdict}">' in html.page(runs)
    assert Merged(runs).exit_status == status


def test_the_page_leads_with_the_worst_and_ends_with_the_gaps():
    text = Page(
        [
            run(
                finding(id="mild", remedy="Later.", untested=("long prompts",)),
                finding(id="grave", remedy="Now.", severity=Severity.CRITICAL),
                finding("skipped", id="abort-race", summary="Needs --disruptive."),
                WAIVED,
                stopped="the budget ran out",
            )
        ]
    ).text
    order = ["Do this first", "Now.", "Later.", "Findings", "One tenant", "Controls", "no evidence"]
    order += ["kvfence check", "kvfence verify", "budget ran out", "long prompts", "Needs --"]
    assert sorted(order, key=text.index) == order
    assert "kvfence audit" not in text


def test_probes_and_routes_that_an_audit_left_out_are_listed():
    gaps = {gap.what: gap.detail for gap in Merged([run(finding("pass"))]).untested}
    assert "cross-canary" in gaps["Probes not run"]
    assert "prefix-sharing" not in gaps["Probes not run"]
    assert gaps["Routes not run"].startswith("/v1/chat/completions, ")


def test_a_control_tells_what_failed_from_what_passed_or_never_ran():
    text = Page([run(finding("fail", "cross-canary"), finding("pass", "prefix-sharing"))]).text
    row = text[text.index("AIS-14") :]
    assert re.search("✕ fail\n+Fail: cross-canary\nPass: prefix-sharing\nNo result from", row)


def test_a_control_that_passed_on_one_route_is_partial_in_every_form():
    runs = [run(finding("pass", "cross-canary"), finding("pass", "length-boundary"))]
    assert "Quality Testing\n½ partial\n" in Page(runs).text
    assert "| CCC-02 Quality Testing | partial |" in markdown.page(runs)
    controls = json.loads(merged_json.page(runs))["controls"]
    assert {control["verdict"] for control in controls} == {"partial", None}


def test_each_run_has_its_own_verdict_beside_the_worst():
    runs = [run(finding(), name="before"), run(finding("pass", summary="Mended."), name="after")]
    text = Page(runs).text
    order = ["✕ 1 test failed, in 1 of 2 runs", "✕ fail\nbefore", "✓ pass\nafter", "Do this first"]
    order += ["✕ fail before", "✓ pass after", "Mended."]
    assert sorted(order, key=text.index) == order
    assert "| before | fail | audit |  |\n| after | pass |" in markdown.page(runs)
    assert [r["verdict"] for r in json.loads(merged_json.page(runs))["runs"]] == ["fail", "pass"]
    page = html.page(runs)
    assert set(re.findall('href="#([^"]+)"', page)) <= set(re.findall(' id="([^"]+)"', page))


@pytest.mark.parametrize(("worst", "folded"), [("fail", 4), ("pass", 0)])
def test_only_open_questions_beside_a_failure_are_folded(worst, folded):
    unclear = (finding("inconclusive", f"rule-{n}") for n in range(4))
    page = html.page([run(finding(worst), *unclear, command="check")])
    fold = "".join(re.findall('<details class="fold">.*?</details>', page, re.DOTALL))
    assert re.findall('<article id="[^"]+" class="(.*?)"', fold) == ["inconclusive"] * folded
    assert page.count("<article") == 5


def test_findings_that_share_a_remedy_keep_their_own_summaries():
    findings = [finding(subject=name, summary=f"Seen on {name}.") for name in ("one", "two")]
    page = Page([run(*findings)])
    assert "two Seen on two." in page.text
    assert [tag for tag, _ in page.tags].count("article") == 1


def test_hostile_text_stays_text():
    page = Page(filled_with(HOSTILE))
    assert page.tags == Page(filled_with("harmless")).tags
    assert '<script>document.title="ran"</script>' in page.text
    assert "{{ 7 * 7 }} &amp; \\x1b[2J\\u202e\\ud800" in page.text


def test_the_page_refers_to_nothing_outside_itself():
    page = html.page(filled_with("harmless"))
    assert not re.search(r'src=|href="[^#]|url\(|@import|<script|<link', page)


_KEYS = "tokens outcome seconds client pairs name pool_tokens context_length text reason expires"
_LEAVES = st.none() | st.floats() | st.integers() | st.text(max_size=3) | st.just(10**400)
_ODD = st.recursive(
    _LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.fixed_dictionaries(dict.fromkeys(_KEYS.split(), _LEAVES))
        | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(_ODD)
def test_odd_evidence_hides_no_failure(odd):
    keys = ("lengths", "timing", "method", "trace", "waiver", "nodes", "context_length")
    evidence = dict.fromkeys(keys, odd)
    findings = finding(evidence=evidence), finding("skipped", evidence=evidence)
    runs = [run(*findings, nodes=odd, url=odd, stopped=odd)]
    assert "1 test failed" in html.page(runs)
    assert "1 test failed" in markdown.page(runs)


@pytest.mark.parametrize("number", ["0", "5e-324", "1e9", "-1", "NaN", "Infinity", "9" * 400])
def test_no_number_breaks_a_picture(number):
    value = json.loads(number)
    evidence = {
        "context_length": value,
        "lengths": [{"tokens": 0, "outcome": "hung", "seconds": value}],
        "timing": {"client": {"pairs": [[value, value]]}},
    }
    nodes = [{"name": "n", "pool_tokens": value, "context_length": value}]
    pictures = charts_of(run(finding(evidence=evidence), nodes=nodes))
    assert len(pictures) == (3 if 0 <= value <= 1e9 else 1)
    places = [shape.attributes.get("d", "") for picture in pictures for shape in picture.shapes]
    assert not re.search("nan|inf", " ".join(places))


@pytest.mark.parametrize(("design", "said"), [("release-on-timeout", True), ("sound", False)])
def test_a_design_that_is_faulty_on_purpose_is_called_so(design, said):
    text = Page([run(finding(), command="verify", design=design)]).text
    assert ("faulty on purpose" in text) is said
